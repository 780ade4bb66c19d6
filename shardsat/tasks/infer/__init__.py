"""`infer`: Paddle's answer for one op, judged by the op's constraints."""
