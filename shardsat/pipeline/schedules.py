"""The schedules, by their names."""

from shardsat.pipeline.dualpipe_v import DualPipeV
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.zb_v import ZbV
from shardsat.pipeline.zero_bubble import ZeroBubble

SCHEDULES: dict[str, type[PipelineSchedule]] = {each.name: each for each in (OneFOneB, ZeroBubble, ZbV, DualPipeV)}
