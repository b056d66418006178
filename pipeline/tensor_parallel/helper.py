"""A helper's life: it loads one shard, and then does what the worker orders."""

import os
import sys
from multiprocessing.connection import Connection

import torch
import torch._dynamo  # the meta device imports it on first use, which would cost every helper seconds
from loguru import logger

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import identify
from ..checkpoint.source import heartbeat
from ..checkpoint.weight_file import changed
from ..errors import ModelError, ShardLost, is_out_of_memory, summary
from ..model.precision import choose_precision
from ..model.rehearsal import MockStage
from ..model.skeleton import build_skeleton
from ..stage import Stage, load_stage
from .group import Group
from .orders import Busy, Connect, Load, Offload, Ready, Restore, Step


def work(line: Connection) -> None:
    order: Load = line.recv()
    logger.remove()
    # `diagnose` would print variables, and so prompts, beside a traceback.
    prefix = f"{{time:HH:mm:ss}} Shard {order.rank}:"
    logger.add(sys.stderr, level="WARNING", format=f"{prefix} {{message}}", diagnose=False)
    try:
        group = Group(order.rank, order.options.tensor_parallel, order.options.device)
        _obey(line, _load(line, order, group), group)
    except (EOFError, ConnectionError):  # the worker has gone
        return
    except ShardLost:
        pass  # the worker finds out which shard was first to fail
    except ModelError as error:
        line.send(error)
    except Exception as error:
        logger.exception("Failed")
        kind = MemoryError if is_out_of_memory(error) else ShardLost
        line.send(kind(f"Shard {order.rank} of the stage failed ({summary(error)})."))
    while True:  # until it is killed
        line.recv()


def _load(line: Connection, order: Load, group: Group) -> Stage | MockStage:
    options, device = order.options, order.options.device
    torch.set_num_threads(order.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    heartbeat.set(lambda: line.send(Busy()))
    checkpoint = Checkpoint(order.model, order.commit, order.trust_code)
    if order.mock is None:
        if identify(checkpoint, lambda _: line.send(Busy())) != order.identity:
            raise changed(f"A file of {checkpoint.name}")
        stage = load_stage(checkpoint, order.layers, options, lambda *_: line.send(Busy()), group)
        line.send(Ready(stage.num_blocks))
        return stage
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    precision = choose_precision(checkpoint, options.dtype, device, options.quantize)
    skeleton = build_skeleton(checkpoint, precision.dtype, device, group)
    mock = MockStage(skeleton, order.layers, precision, order.mock, device)
    line.send(Ready(free))
    return mock


def _obey(line: Connection, stage: Stage | MockStage, group: Group) -> None:
    while True:
        match line.recv():
            case Step(spans, threads):
                if threads != torch.get_num_threads():
                    torch.set_num_threads(threads)
                rows = sum(span.end - span.start for span in spans)
                hidden = torch.empty(rows, stage.hidden_size, dtype=torch.float32, device=stage.device)
                with group.stepping():
                    group.share(hidden)
                    stage.forward(spans, hidden)
            case Connect(port, environment):
                os.environ.update(environment)
                group.connect(port)
            case Offload() if isinstance(stage, Stage):
                stage.offload()
                line.send(Ready())
            case Restore() if isinstance(stage, Stage):
                stage.restore()
                line.send(Ready())
