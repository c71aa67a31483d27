"""One training run within a time budget: generate text, train the drafter, then score and save it."""

import hashlib
import logging
import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch

from headlong.api.fingerprints import identify_model, name_differences
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.config import read_config
from headlong.loader.files import locate_model
from headlong.loader.generation import read_eos_ids
from headlong.models.base import FINAL, Config
from headlong.runner.compatibility import choose_device
from headlong.runner.machine import usable_cores
from headlong.runner.startup import release_memory
from headlong.training.batches import Score, TrainingBatch, count_tokens, loss_of, make_target_stats, score
from headlong.training.networks import DEPTH, NETWORKS, TrainableDrafter
from headlong.training.prompts import HELD_OUT, QUESTION, TRAINING, Prompts, read_prompts
from headlong.training.recorder import Recorder, Transcript
from headlong.training.run_folder import RunFolder
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import EngineOptions

logger = logging.getLogger(__name__)

_LENGTH = 512  # of a transcript, at most
_GENERATING_ENDS, _TRAINING_ENDS = 0.65, 0.985  # shares of the time; text is scarcer than training steps
_SAVE_SECONDS = 30
_BATCH = {"cpu": 1, "cuda": 8}  # transcripts
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_RATE = 0.5  # the learning rate times the hidden size
# How many depths successive steps train. Each depth costs as much as the first, which matters most. The first step
# trains all, so that the optimizer has a state to save for every weight.
_LEVELS = DEPTH, 1, 2, 1


def _digest_prompts(prompts: list[list[int]] | None) -> str:
    return hashlib.sha256(repr(prompts).encode()).hexdigest()


class Trainer:
    def __init__(
        self, model: str, options: EngineOptions, kind: str, output: Path, data: Path | None, seconds: float
    ) -> None:
        self._options, self._kind, self._seconds, self._device = options, kind, seconds, choose_device(options)
        self._folder = locate_model(model, options.revision, weights=True, code=options.trust_remote_code)
        self._config: Config = read_config(self._folder, options)[1]
        if self._config.encoder:
            raise ModelError("learned drafters cannot draft for an encoder-decoder")
        if (tokenizer := Tokenizer.load(self._folder)) is None:
            raise ModelError(f"{model} has no tokenizer")
        self._aux_layers = *NETWORKS[kind].layers(self._config), FINAL
        self._eos_ids = read_eos_ids(self._folder) | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set())
        self._length = min(_LENGTH, self._config.context.usual)
        given = read_prompts(data, tokenizer, self._config.vocab_size) if data else None
        self._prompts = Prompts(tokenizer, given, self._length)
        settings = {"kind": kind, "data": _digest_prompts(given)}
        settings |= {"dtype": options.dtype, "quantization": str(options.quantization)}
        identity = settings | {f"model's {part}": digest for part, digest in identify_model(self._folder).items()}
        self._run_folder = RunFolder(output, identity)
        recorded = self._run_folder.identity
        if self._run_folder.version == 1:
            identity = settings | {"model": str(self._folder.resolve())}
            if given and recorded["data"] != _digest_prompts(None) and self._held_out_are_among(given, tokenizer):
                identity["data"] = recorded["data"]
        if differences := name_differences(identity, recorded):
            self._run_folder.refuse(differences[0])
        self._origin = time.monotonic() - self._run_folder.seconds_spent

    def _held_out_are_among(self, prompts: list[list[int]], tokenizer: Tokenizer) -> bool:
        """Compares text without white space: version 1 hashed tokens, and gave some tokenizers extra spaces."""

        def letters(tokens: list[int]) -> str:
            return "".join(tokenizer.decode(tokens).replace("\ufffd", "").split())

        texts = [letters(prompt) for prompt in prompts]
        ends = [letters(each.tokens[: each.prompt_length].tolist()) for each in self._run_folder.transcripts(HELD_OUT)]
        return all(any(text.endswith(end) for text in texts) for end in ends)  # a long prompt lost its start

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    def complete(self, show: Callable[[str], None]) -> Score:
        """Runs to the end, and often calls `show` with a status line."""
        try:
            return self._complete(show)
        except torch.OutOfMemoryError:
            raise OptionError(
                "the GPU's memory ran out; what was saved is kept, so free some and repeat the command, "
                "or add --device cpu"
            ) from None
        finally:
            self._run_folder.close()

    def _complete(self, show: Callable[[str], None]) -> Score:
        wants_text = self.spent < _GENERATING_ENDS * self._seconds or not self._has_text()
        if wants_text and not self._run_folder.load("learning"):
            self._generate(show)
            release_memory()
        if not self._has_text():
            raise OptionError("the time ran out before the model had generated enough text; give it more --minutes")
        transcripts, tables = self._run_folder.transcripts(TRAINING), self._run_folder.load("tables")
        torch.set_num_threads(self._options.threads or usable_cores())
        torch.manual_seed(0)
        stats = make_target_stats(transcripts, tables["embedding"], tables["head"], self._device)
        network = NETWORKS[self._kind](stats).to(self._device)
        self._train(network, transcripts, show)
        commonest = int(count_tokens(transcripts, self._config.vocab_size).argmax())
        network.eval()
        result = score(network, self._run_folder.transcripts(HELD_OUT), tables["head"].to(self._device), commonest)
        sizes = {"hidden_size": network.hidden, "vocab_size": network.vocab}
        config = network.config(self._config) | sizes | {"max_position_embeddings": self._config.context.usual}
        self._run_folder.finish(config, network.tensors())
        return result

    def _has_text(self) -> bool:
        return bool(self._run_folder.transcripts(TRAINING) and self._run_folder.transcripts(HELD_OUT))

    def _generate(self, show: Callable[[str], None]) -> None:
        run_folder, prompts, rng = self._run_folder, self._prompts, random.Random()
        recorder = Recorder(self._folder, self._options, self._device, self._aux_layers, self._length)
        run_folder.save("tables", dict(zip(("embedding", "head"), recorder.read_tables(), strict=True)), self.spent)
        prompts.restore(run_folder.transcripts(HELD_OUT))
        unsaved: dict[str, list[Transcript]] = {TRAINING: [], HELD_OUT: []}
        num_tokens, saved_at, is_over = 0, self.spent, False
        while not is_over or recorder.num_open:
            if is_over := is_over or self.spent > _GENERATING_ENDS * self._seconds:
                recorder.cancel_all()
            while not is_over and recorder.num_open < recorder.num_lanes:
                recorder.submit(prompts.next(), rng.getrandbits(40), self._eos_ids)
            for spec, transcript in recorder.step():
                if spec.purpose == QUESTION:
                    prompts.take_question(transcript)
                elif (answered := len(transcript.tokens) - transcript.prompt_length) > 1:
                    unsaved[spec.purpose].append(transcript)
                    num_tokens += answered
            is_due = self.spent > saved_at + _SAVE_SECONDS or len(unsaved[TRAINING]) >= recorder.num_lanes
            if is_due or (is_over and not recorder.num_open):
                for purpose, transcripts in unsaved.items():
                    if transcripts:
                        run_folder.add_transcripts(purpose, transcripts, self.spent)
                        transcripts.clear()
                saved_at = self.spent
                if not is_over and (is_over := run_folder.is_full):
                    logger.warning(
                        "The model stops generating early, as its hidden states have taken half of the free disk"
                    )
            show(f"Generating ({num_tokens:,} tokens), second")

    def _train(self, network: TrainableDrafter, transcripts: list[Transcript], show: Callable[[str], None]) -> None:
        """The learning rate decays with wall time, and reaches zero when the time is up."""
        device, saved = self._device.type, self._run_folder.load("learning")
        groups = [
            {"params": [weight for weight in network.parameters() if weight.dim() == dim], "weight_decay": decay}
            for dim, decay in ((2, 0.3), (1, 0.0))  # a norm's gain may set the size of the logits
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        began, steps = saved.get("clock", torch.tensor([self.spent, 0])).tolist()
        for name, weight in network.named_parameters() if saved else ():
            weight.data.copy_(saved[name])
            optimizer.state[weight] = {key: saved[f"{name} {key}"].to(device, copy=True) for key in _ADAM_STATE}
        end, saved_at, queue, mean = _TRAINING_ENDS * self._seconds, self.spent, list[Transcript](), 0.0
        while not steps or self.spent < end:
            num_levels = _LEVELS[int(steps) % len(_LEVELS)]
            steps, queue = steps + 1, queue or random.sample(transcripts, len(transcripts))
            batch, queue = queue[: _BATCH[device]], queue[_BATCH[device] :]
            left = min(max((end - self.spent) / max(end - began, 1e-3), 0), 1)
            for group in optimizer.param_groups:
                group["lr"] = min(_RATE / network.hidden, 3e-3) * min(steps / 30, 1, 1.5 * left)
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = loss_of(network, TrainingBatch.of(batch, network.stats), num_levels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            if not math.isfinite(torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)):
                raise ModelError("the loss is not a number; start again in another folder, with --dtype float32")
            optimizer.step()
            mean += (loss.item() / num_levels - mean) * (0.05 if mean else 1)
            if saved_at + _SAVE_SECONDS < self.spent < end:
                tensors = {"clock": torch.tensor([began, steps])}
                for name, weight in network.named_parameters():
                    tensors |= {name: weight} | {f"{name} {key}": optimizer.state[weight][key] for key in _ADAM_STATE}
                self._run_folder.save("learning", tensors, self.spent)
                saved_at = self.spent
            show(f"Training (step {int(steps):,}, loss {mean:.2f}), second")
