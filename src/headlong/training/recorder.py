"""Runs the target model in its own engine, and records the hidden states that a drafter is trained on."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from headlong.api.assembly import Caller, EngineServices, build_engine
from headlong.loader.config import read_config
from headlong.runner.model_runner import ModelRunner
from headlong.runner.startup import start_runner
from headlong.types.errors import EngineError
from headlong.types.messages import Cancel, EngineRequest, Stops, Submit
from headlong.types.options import EngineOptions
from headlong.types.sampling import Sampling
from headlong.types.steps import StepPlan, StepRunner

_LANES = {"cpu": 32, "cuda": 128}


class PromptSpec(NamedTuple):
    prompt: list[int]
    max_tokens: int
    temperature: float
    purpose: str


class Transcript(NamedTuple):
    tokens: Tensor
    states: Tensor  # bfloat16, a row for each token but the last, with the auxiliary hidden states side by side
    prompt_length: int


class Recorder:
    """Each open request has a *lane*: a buffer to which each step adds its hidden states. Its seed encodes the lane."""

    def __init__(
        self, folder: Path, options: EngineOptions, device: torch.device, aux_layers: tuple[int, ...], length: int
    ) -> None:
        self.num_lanes = lanes = _LANES[device.type]
        self._hidden = read_config(folder, options)[1].hidden_size
        # Before the engine starts, so that its KV cache takes only the memory that is left.
        self._states = torch.empty(lanes, length, len(aux_layers) * self._hidden, dtype=torch.bfloat16, device=device)
        options = dataclasses.replace(
            options,
            max_model_len=length,
            max_num_seqs=lanes,
            speculate="off",
            enable_prefix_caching=False,
            numa_shards=1,
            language_model_only=True,
        )
        runner, info, _ = start_runner(folder, options, aux_layers=aux_layers)
        assert isinstance(runner, ModelRunner)
        self._runner, self._model = runner, info.model
        self._lane_of_slot = torch.zeros(lanes, dtype=torch.int64, device=device)
        self._free, self._open, self._ids = list(range(lanes)), dict[int, tuple[PromptSpec, int]](), itertools.count()
        services = EngineServices(None, Caller(_never, _never))
        self._engine = build_engine(cast(StepRunner, _RecordingRunner(runner, self)), options, services)

    @property
    def num_open(self) -> int:
        return len(self._open)

    def submit(self, spec: PromptSpec, seed: int, eos_ids: frozenset[int]) -> None:
        id, lane = next(self._ids), self._free.pop()
        sampling = Sampling(temperature=spec.temperature, min_p=0.02, seed=seed * self.num_lanes + lane)
        self._open[id] = spec, lane
        request = EngineRequest(
            id=id,
            prompt=spec.prompt,
            max_tokens=spec.max_tokens,
            sampling=sampling,
            stops=Stops(eos_ids=eos_ids),
            short_length=self._model.short_context,
            short_offset=self._model.num_positions,
        )
        self._engine.handle(Submit([request]))

    def cancel_all(self) -> None:
        """Cancels every open request. The next step returns what each has generated so far."""
        for id in self._open:
            self._engine.handle(Cancel(id))

    def step(self) -> Iterator[tuple[PromptSpec, Transcript]]:
        for update in self._engine.step().updates:
            spec, lane = self._open.pop(update.id)
            if update.error:
                raise EngineError(update.error)
            self._free.append(lane)
            tokens = torch.tensor(spec.prompt + [token.id for token in update.parts[0].tokens])
            states = self._states[lane, : len(tokens) - 1].to("cpu", copy=True)
            yield spec, Transcript(tokens, states, len(spec.prompt))

    def record(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._lane_of_slot[admission.slot] = admission.sampling.seed % self.num_lanes
        slots, positions, states = self._runner.read_aux_states()
        self._states[self._lane_of_slot[slots], positions] = states.bfloat16()

    def read_tables(self) -> tuple[Tensor, Tensor]:
        """The embedding and the head as the engine applies them, [vocab, hidden], whatever their names and packing."""
        model = self._runner.model
        kernels, vocab = model.kernels, model.config.vocab_size
        ids = torch.arange(vocab, dtype=torch.int32, device=kernels.device)
        embedding = torch.cat(
            [model.embed_tokens(chunk).to("cpu", torch.float32, copy=True) for chunk in ids.split(1024)]
        )
        identity = kernels.allocate(self._hidden, self._hidden)
        head = kernels.allocate(self._hidden, vocab, torch.float32)
        identity.fill_diagonal_(1)
        model.lm_head.logits(identity, head)
        return embedding, head.T.cpu().contiguous()


class _RecordingRunner:
    def __init__(self, runner: ModelRunner, recorder: Recorder) -> None:
        self._runner, self._recorder = runner, recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def forward(self, plan: StepPlan) -> None:
        self._runner.forward(plan)
        self._recorder.record(plan)


def _never(message: object) -> NoReturn:
    raise AssertionError("no request here has a logits processor")
