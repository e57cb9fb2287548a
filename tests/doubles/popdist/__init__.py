"""A test double of popdist. A test plays poprun by setting the DOUBLE_ variables; gloo stands for the IPU links."""

import os
from datetime import timedelta

import torch.distributed


def isPopdistEnvSet():
    return "DOUBLE_INSTANCES" in os.environ


def init():
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{os.environ['DOUBLE_MEETING']}",
        rank=getInstanceIndex(),
        world_size=getNumInstances(),
        timeout=timedelta(seconds=120),
    )


def getInstanceIndex():
    return int(os.environ["DOUBLE_INSTANCE"])


def getNumInstances():
    return int(os.environ["DOUBLE_INSTANCES"])


def getNumTotalReplicas():
    return int(os.environ["DOUBLE_REPLICAS"])


def execute_on_instances(instances, function, *args):
    if getInstanceIndex() in instances:
        function(*args)
