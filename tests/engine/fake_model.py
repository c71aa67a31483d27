"""A hash as a model, a matching grammar and logits processor, and each request's expected output without an engine.

A cell (a KV cache entry) is a digest of its token and of every cell it attends to, as real ones depend on context.
"""

import functools
import pickle
from concurrent.futures import Future
from dataclasses import dataclass, replace

from headlong.types.messages import OutputPart
from headlong.types.steps import Token

VOCAB = 6  # small, so that blind drafts are accepted and stop tokens come up


def encode(cells, token, adapter, inputs, source, offset):
    positions = (inputs and inputs.positions) or [0]
    position = positions[len(cells)] if len(cells) < len(positions) else positions[-1] + len(cells) + 1 - len(positions)
    return hash((*cells, token, adapter[0] if adapter else -5, position + offset, *source))


def encode_source(source, adapter):
    return (
        [hash((*source.tokens, index, adapter[0] if adapter else -5)) for index in range(source.length)]
        if source
        else []
    )


def logits_of(cells):
    return [-(hash((*cells, token)) % 1_000_003) / 400_000 for token in range(VOCAB)]


def choose(cells, sampling, choice, output_index, edited=None, mask=None):
    """A sample, or a beam's candidates. A log-prob tells apart tokens that are equal by luck."""
    raw = logits_of(cells)
    scores = {id: score for id, score in enumerate(edited or raw) if mask is None or mask[id]}
    if sampling.num_candidates:
        best = sorted(scores, key=lambda id: -scores[id])[: sampling.num_candidates]
        return [Token(id, raw[id], score=scores[id]) for id in best]
    id = max(scores, key=lambda id: scores[id] + hash((sampling.seed, choice, output_index, id)) % 1009 / 300)
    return [Token(id, raw[id])]


@dataclass
class Grammar:
    state: int = 0
    satisfied = True
    exhausted = False
    problem = None

    def push(self, token):
        self.state = hash((self.state, token))

    def mask(self):
        return bytes(id == self.state % VOCAB or hash((self.state, id)) % 5 < 2 for id in range(VOCAB))

    def masks(self, draft):
        states = {-1: self}
        for node, parent in enumerate(draft.parents if draft else []):
            states[node] = states[parent].copy()
            states[node].push(draft.tokens[node])
        return {node: state.mask() for node, state in states.items()}

    def copy(self):
        return replace(self)


def edit(logits, tokens):
    return [logit - hash((*tokens, id)) % 7 / 5 for id, logit in enumerate(logits)]


class Threads:
    """Runs a task at once, unless `is_slow` says otherwise. It is then left for `catch_up`."""

    def __init__(self):
        self.is_slow = lambda: False
        self.unfinished = []

    def submit(self, task):
        future = Future()
        if self.is_slow():
            self.unfinished.append((future, task))
        else:
            future.set_result(task())
        return future

    def catch_up(self):
        while self.unfinished:
            future, task = self.unfinished.pop()
            if not future.cancelled():
                future.set_result(task())


class Services:
    def __init__(self):
        self.threads = Threads()
        self.processor_calls = []

    def grammar(self, request):
        return Grammar()

    def call_processors(self, questions):
        self.processor_calls += [(request.id, tokens) for request, asked in questions for tokens in asked.tokens]
        return [self.threads.submit(functools.partial(_edit_rows, asked)) for _, asked in questions]


def _edit_rows(asked):
    return [
        pickle.dumps(edit(pickle.loads(row), tokens)) for tokens, row in zip(asked.tokens, asked.logits, strict=True)
    ]


def tokens_alone(request, choice=0):
    output = []
    while len(output) < request.max_tokens and not _ends(request, output):
        output += _next(request, output, choice)[:1]
    return output


def parts_alone(request):
    if request.beams:
        outputs = _search(request)
    else:
        outputs = [tokens_alone(request, choice) for choice in range(request.width)]
        if request.num_outputs < request.width:
            outputs.sort(key=lambda output: (_is_cut(request, output), -sum(token.logprob for token in output)))
    return [
        OutputPart(i, output, "stop" if _ends(request, output) else "length")
        for i, output in enumerate(outputs[: request.num_outputs])
    ]


def scores_alone(request):
    cells = _cells(request, request.prompt)
    return [logits_of(cells[: index + 1])[token] for index, token in enumerate(request.prompt[1:])]


def _search(request):
    """Stops as soon as there are enough finished beams."""
    live, done = [(0, [])], []
    while live and not (len(done) == request.width and not _is_cut(request, done[-1][1])):
        found = [
            (score + token.score, [*output, token]) for score, output in live for token in _next(request, output, 0)
        ]
        found.sort(key=lambda beam: -beam[0])
        is_last = len(found[0][1]) == request.max_tokens
        eligible = found if is_last and request.grammar else found[: request.width]
        done += [(score / len(output), output) for score, output in eligible if is_last or _ends(request, output)]
        done = sorted(done, key=lambda beam: (_is_cut(request, beam[1]), -beam[0]))[: request.width]
        live = [] if is_last else [beam for beam in found if not _ends(request, beam[1])][: request.width]
    return [output for _, output in done]


def _next(request, output, choice):
    tokens, rules, grammar = request.prompt + [token.id for token in output], request.sampling.rules, Grammar()
    for token in output:
        grammar.push(token.id)
    cells = _cells(request, tokens)
    edited = edit(logits_of(cells), tokens) if rules and rules.edited else None
    return choose(cells, request.sampling, choice, len(output), edited, grammar.mask() if request.grammar else None)


def _cells(request, tokens):
    cells, offset = [], request.short_offset if len(tokens) <= request.short_length else 0
    for token in tokens:
        cells.append(
            encode(
                cells, token, request.adapter, request.inputs, encode_source(request.source, request.adapter), offset
            )
        )
    return cells


def _ends(request, output):
    return bool(output) and output[-1].id in request.stops.eos_ids | request.stops.token_ids


def _is_cut(request, output):
    return request.grammar is not None and not _ends(request, output)
