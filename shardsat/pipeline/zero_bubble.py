"""The zero-bubble schedule, plain or interleaved, in PyTorch's order. It is ZB-1P of arXiv 2401.10241."""

from shardsat.pipeline.one_f_one_b import OneFOneB


class ZeroBubble(OneFOneB):
    """As 1F1B, but rank r runs the weights' gradients r passes late. They then fill its wait at the step's end."""

    name = "zero-bubble"
    splits_backward = True
    usual_bubble = 0.45

    def lags(self, rank: int) -> tuple[int, ...]:
        warm_up = (self.interleave - 1) * self.round + self.ranks - 1 - rank
        return 0, warm_up, warm_up + rank
