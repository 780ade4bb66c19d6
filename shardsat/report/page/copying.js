// The buttons that copy a command or a framework's settings.
for (const button of document.querySelectorAll(".copyable button")) {
  button.hidden = false;
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  button.addEventListener("click", () => {
    // Unlike the clipboard's own interface, this also works in a notebook's frame and over plain HTTP.
    const text = button.parentNode.querySelector("pre");
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
}
