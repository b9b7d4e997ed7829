"""A simulated engine, driven as vLLM's engine process drives its core."""

import atexit
import gc
import itertools
import tempfile
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.rig import configs  # isort: skip  # Chooses vLLM's platform.

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from tests.support.rig.executor import SimulatedExecutor
from tests.support.rig.model import Script

_PATIENCE_S = 60
atexit.register(gc.unfreeze)  # An engine core freezes the heap.


@dataclass(eq=False)
class Job:
    id: str
    prompt: list
    script: Script
    reply: list = field(default_factory=list)
    finished: bool = False
    starts: list = field(default_factory=list)
    """Where the model took it up, each time that it was admitted."""
    loads: list = field(default_factory=list)
    """The tokens of each load that the connector began."""

    kv_transfer_params: dict | None = None
    """What the connector returned with the reply."""

    @property
    def reused(self):
        return self.starts[0]

    @property
    def text(self):
        return self.prompt + self.reply


class Engine:
    """Its ranks are spread evenly over the hosts of `pools`. The scheduler is on the first."""

    def __init__(self, blueprint, *pools):
        self.pools = pools
        self._folder = tempfile.TemporaryDirectory()
        self._ids = itertools.count()
        self._requests = weakref.WeakSet()
        self.figures = Counter()
        """The sum of each figure that the connector has reported."""
        sockets = [pool.socket for pool in pools]
        settings = {"socket": str(sockets[0]), "autostart": False}
        settings |= {"pool_timeout": 60, "lookup_timeout": 60} | blueprint.settings
        with configs.conv_layout(blueprint.conv_layout):
            self.blueprint = blueprint = configs.with_block_for_a_state(blueprint)
            members = {"blueprint": blueprint, "sockets": sockets}
            executor = type("Executor", (SimulatedExecutor,), members)
            root = Path(self._folder.name)
            self.config = configs.engine_config(blueprint, root, executor, settings)
            self.core = EngineCore(self.config, executor, True)
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        self.executor.attach(self.scheduler)
        self.model = self.executor.model
        self.model.weights = blueprint.weights
        self.copiers = [worker.copier for worker in self.executor.workers]
        # The model has no encoder to size these by.
        self.scheduler.max_num_encoder_input_tokens = 1 << 20
        self.scheduler.encoder_cache_manager = EncoderCacheManager(1 << 20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.executor.shutdown()
        self.scheduler.shutdown()
        self.model.caches.clear()
        self._folder.cleanup()

    def adapter(self, weights, number=1):
        folder = configs.save_snapshot(Path(self._folder.name), weights, "adapter_config.json", {})
        return LoRARequest(f"adapter-{number}", number, str(folder))

    def submit(self, prompt, max_tokens=1, *, stop_after=None, images=(), sampling=None, **inputs):
        """An image is (offset, length, identifier). `inputs` are those of vLLM's `Request`."""
        lora, embeds = inputs.get("lora_request"), inputs.get("prompt_embeds")
        marks = [(offset, identifier) for offset, _, identifier in images]
        if embeds is not None:
            marks += enumerate(map(str, embeds.tolist()))
        everywhere = f"{lora and Path(lora.lora_path).resolve().name} {inputs.get('cache_salt')}"
        script = Script(prompt, max_tokens, everywhere, marks)
        stops = [script.tokens[len(prompt) + stop_after - 1]] if stop_after else []
        job = Job(str(next(self._ids)), list(prompt), script)
        request = Request(
            job.id,
            list(prompt) if embeds is None else None,
            SamplingParams(max_tokens=max_tokens, stop_token_ids=stops, **sampling or {}),
            None,
            mm_features=[_image(*image) for image in images],
            block_hasher=self.core.request_block_hasher,
            **inputs,
        )
        self._requests.add(request)
        self.executor.jobs[job.id] = job
        self.core.add_request(request)
        return job

    def run(self, *args, **kwargs):
        """One request, on an empty prefix cache, until all its stores have ended."""
        self.forget()
        job = self.submit(*args, **kwargs)
        self.drain()
        assert job.finished
        return job

    def abort(self, job):
        self.core.abort_requests([job.id])
        job.finished = True

    def preempt(self):
        """The newest running request, whether or not memory is short."""
        self.scheduler._preempt_request(self.scheduler.running.pop(), time.monotonic())

    def forget(self):
        """Empty vLLM's own prefix cache."""
        self.drain()
        assert self.core.reset_prefix_cache()

    @property
    def is_busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def step(self):
        outputs, ran_model = self.core.step_fn()
        self.core.post_step(ran_model)
        for batch in (outputs or {}).values():
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                stats = batch.scheduler_stats.kv_connector_stats
                for key, values in stats.get("KVPlugConnector", stats).items():
                    self.figures[key.replace("\n", " ")] += sum(values)
            for output in batch.outputs:
                job = self.executor.jobs[output.request_id]
                job.reply += output.new_token_ids
                job.finished |= output.finished
                job.kv_transfer_params = output.kv_transfer_params
                assert str(output.finish_reason) != "error"
                assert job.text == job.script.tokens[: len(job.text)]
        if not ran_model:
            time.sleep(0.0002)

    def step_until(self, condition):
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        self.step_until(lambda: not self.is_busy)

    def finish(self):
        for copier in self.copiers:
            copier.open()
        self.drain()

    def audit(self):
        """Finish all work, and check that nothing is left held."""
        self.finish()
        blocks = self.scheduler.kv_cache_manager.block_pool
        assert blocks.get_num_free_blocks() == blocks.num_gpu_blocks - 1, "blocks are still held"
        assert all(cache.is_poison(0) for cache in self.model.caches), "the null block was written"
        if self._requests:
            gc.collect()
        assert not self._requests, "requests are still referred to"
        for stats in (pool.stats() for pool in self.pools):
            assert (stats.pinned_slots, stats.reserved_slots) == (0, 0), "slots are still held"


def _image(offset, length, identifier):
    return MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset, length))
