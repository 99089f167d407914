"""An operation's lifecycle as a DBOS Transact workflow of four empty steps.

The request is stored once, as the workflow's input, and the result once, as a step's output.

The environment gives DATABASE_URL, SCHEMA, MODE (threads or async), CLIENTS, and the JSON of
REQUEST and RESULT. Each line of input, "PREFIX FIRST END", runs the workflows PREFIX-FIRST up to
PREFIX-END and is answered with "done".
"""

import asyncio
import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop
from dbos import DBOS, SetWorkflowID

Json = dict[str, Any]

CLIENTS = int(os.environ["CLIENTS"])
REQUEST: Json = json.loads(os.environ["REQUEST"])
RESULT: Json = json.loads(os.environ["RESULT"])


@DBOS.step()
def stage(request: Json) -> None:
    pass


@DBOS.step()
def submitted() -> str:
    return "task-1"


@DBOS.step()
def settle(task_id: str) -> Json:
    return RESULT


@DBOS.step()
def publish(result: Json) -> None:
    pass


@DBOS.workflow()
def lifecycle(request: Json) -> None:
    stage(request)
    publish(settle(submitted()))


@DBOS.step()
async def stage_async(request: Json) -> None:
    pass


@DBOS.step()
async def submitted_async() -> str:
    return "task-1"


@DBOS.step()
async def settle_async(task_id: str) -> Json:
    return RESULT


@DBOS.step()
async def publish_async(result: Json) -> None:
    pass


@DBOS.workflow()
async def lifecycle_async(request: Json) -> None:
    await stage_async(request)
    await publish_async(await settle_async(await submitted_async()))


def rounds() -> Iterator[list[str]]:
    """Yields each round's workflow ids, and reports it done when the next is asked for."""
    print("ready", flush=True)
    for line in sys.stdin:
        prefix, first, end = line.split()
        yield [f"{prefix}-{n}" for n in range(int(first), int(end))]
        print("done", flush=True)


def run_on_threads() -> None:
    def run(workflow_id: str) -> None:
        with SetWorkflowID(workflow_id):
            lifecycle(REQUEST)

    with ThreadPoolExecutor(CLIENTS) as threads:
        for ids in rounds():
            list(threads.map(run, ids))


async def run_on_tasks() -> None:
    async def client(ids: Iterator[str]) -> None:
        for workflow_id in ids:
            with SetWorkflowID(workflow_id):
                await lifecycle_async(REQUEST)

    for ids in rounds():
        shared = iter(ids)
        await asyncio.gather(*(client(shared) for _ in range(CLIENTS)))


def main() -> None:
    DBOS(
        config={
            "name": "lifecycles",
            "system_database_url": os.environ["DATABASE_URL"],
            "dbos_system_schema": os.environ["SCHEMA"],
            "sys_db_pool_size": CLIENTS + 4,
            # The default spends a round trip on testing each connection that it takes.
            "db_engine_kwargs": {"pool_pre_ping": False},
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    if os.environ["MODE"] == "async":
        uvloop.run(run_on_tasks())
    else:
        run_on_threads()
    DBOS.destroy()


if __name__ == "__main__":
    main()
