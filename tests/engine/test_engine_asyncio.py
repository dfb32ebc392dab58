"""Awaiting requests and iterating over them."""

import asyncio
import threading

import pytest
from engine_helpers import OVERFLOW, PATIENCE, Gate, engine_for, overflowing, pages_held, prompts_of, tiny

from warploom.engine.request import merged

PROMPTS = prompts_of(5, 70, 9)


@pytest.fixture
def engine():
    with engine_for(tiny()) as engine:
        yield engine


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def streamed(request):
    return [token async for piece in request for token in piece.token_ids]


async def awaited(request):
    return (await request).token_ids


def test_awaited_iterated_and_merged_requests_give_what_generate_does(engine):
    wanted = engine.generate(PROMPTS, 6)

    async def main():
        requests = engine._start(PROMPTS, max_new_tokens=6)
        pieces = [each async for each in merged(requests)]
        for at, result in enumerate(wanted):
            own = [piece for index, piece in pieces if index == at]
            assert [token for piece in own for token in piece.token_ids] == result.token_ids
            assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]
        assert await asyncio.gather(*(engine.submit(prompt, 6) for prompt in PROMPTS)) == wanted
        assert await streamed(requests[0]) == await awaited(requests[0]) == wanted[0].token_ids  # after its end
        assert [request.prompt_token_ids for request in requests] == PROMPTS
        assert requests[0].cached_tokens == 0 < requests[1].cached_tokens < len(PROMPTS[1])

    run(main())


async def leave(request):
    async for _ in request:
        break
    await asyncio.Event().wait()


@pytest.mark.parametrize("wait", [awaited, streamed, leave])
def test_cancelling_the_task_or_leaving_the_loop_cancels_the_request(engine, wait):
    async def main():
        gate, request = Gate(engine), engine.submit(PROMPTS[0], 200)
        gate.hold_after(4)
        task = asyncio.create_task(wait(request))
        await asyncio.sleep(0)
        if wait is not leave:
            task.cancel()
        while engine._client.wanted:
            await asyncio.sleep(0)
        gate.open()
        return await request

    result = run(main())
    assert result.finish_reason == "cancelled" and len(result.token_ids) < 10 and not pages_held(engine)


def test_many_streams_take_no_threads_and_one_wake_up_a_step():
    async def main(engine):
        loop, wakes, threads = asyncio.get_running_loop(), [], threading.active_count()
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *given: (wakes.append(threading.active_count()), wake(*given))
        with engine.paused():
            requests = engine._start([[at] for at in range(100)], max_new_tokens=5)
        assert {len(tokens) for tokens in await asyncio.gather(*map(streamed, requests))} == {5}
        assert len(wakes) <= 6 and set(wakes) == {threads}

    with engine_for(tiny(), pages=200, max_batch=100, max_step_tokens=128) as engine:
        run(main(engine))


@pytest.mark.parametrize("wait", [awaited, streamed])
def test_awaiting_inside_a_pause_raises_but_other_tasks_wait_through_it(engine, wait):
    async def main():
        begun = asyncio.Event()

        async def other():
            await begun.wait()
            return await wait(engine.submit(PROMPTS[0], 3))

        task = asyncio.create_task(other())
        with engine.paused():
            begun.set()
            with pytest.raises(RuntimeError, match="no step runs inside"):
                await asyncio.gather(wait(engine.submit(PROMPTS[0], 3)))
        assert len(await task) == 3

    run(main())


def test_a_failed_request_raises_and_a_closed_loop_harms_no_other():
    with engine_for(overflowing()) as engine:
        for wait in awaited, streamed:
            with pytest.raises(RuntimeError, match="overflow"):
                run(wait(engine.submit([OVERFLOW], 3)))
        gate, request, loop = Gate(engine), engine.submit([1], 8), asyncio.new_event_loop()
        gate.hold_after(4)
        loop.run_until_complete(anext(stream := aiter(request)))
        loop.close()
        gate.open()
        assert len(request.result(PATIENCE).token_ids) == 8
        run(stream.aclose())
