"""Rewrites a normalized schema with only the keywords that llguidance enforces."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence

from llguidance import LLMatcher

from headlong.inputs.text.schemas import lookarounds, patterns
from headlong.inputs.text.schemas.budget import Budget
from headlong.inputs.text.schemas.dialects import BOUNDS, DEFS, Keywords, Schema
from headlong.inputs.text.schemas.logic import Logic

UNFINISHED = "\0"  # ends a key of which only the start has been written

_STEPS = 300_000  # for the schema's structure, and as many for its patterns
_STEPS_IN_A_SCHEMA = 4
_STEPS_IN_A_TRIAL = 50  # of whether llguidance takes a pattern
_MAX_BRANCHES = 64  # of a union that stands for another keyword
_MAX_RIVALS = 4  # branches of a `oneOf` that are each made to exclude the others
_MAX_KEY_PATTERNS = 16  # llguidance compares each pair
_CONTAINED_WITHIN = 8  # items
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in int64, and reads bounds as float64
_LARGEST_COUNT = 2**31 - 1
_ENFORCED = ("type", "const", "enum", "required", "minLength", "maxLength", "minItems", "maxItems")
_APPROXIMATED = (
    *("oneOf", "not", "if", "contains", "unevaluatedItems"),
    *("propertyNames", "patternProperties", "minProperties", "unevaluatedProperties"),
)


class Lowering:
    """`schema` is for llguidance. Unless `exact`, it allows values that the original does not, and these need a check.

    Conditions and negations become unions, and llguidance multiplies those out. Without `thorough` they are left to the
    check. `key_orders` are lists of keys, each in the order in which an object has already been begun.
    """

    def __init__(self, root: Keywords, *, thorough: bool, key_orders: Sequence[Sequence[str]] = ()) -> None:
        self.exact = True
        self._thorough = thorough
        self._key_orders = key_orders
        self._budget, self._pattern_budget = Budget(_STEPS), Budget(_STEPS)
        self._logic = Logic(root, self._budget)
        self._names: dict[str, str] = {}
        self._targets: list[Keywords] = []
        self._patterns: dict[str, list[str]] = {}
        lowered = self._lower(root)
        defs = {str(name): self._lower(target) for name, target in enumerate(self._targets)}  # which grows meanwhile
        self.schema: Keywords = {"allOf": [lowered], "$defs": defs}

    def _lower(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            self._budget.spend()
            return schema
        self._budget.spend(_STEPS_IN_A_SCHEMA)
        self._budget.spend_on(
            [*map(schema.get, ("const", "enum", "required", "pattern")), *schema.get("properties", ())]
        )
        schema = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        if "$ref" in schema:
            return {"$ref": self._refer(schema)}
        self.exact &= schema.keys().isdisjoint(_APPROXIMATED) and not schema.get("uniqueItems")
        lowered: Keywords = {}
        further: list[Schema] = []
        for keyword, value in schema.items():
            if keyword in ("items", "additionalProperties"):
                lowered[keyword] = self._lower(value)
            elif keyword in ("prefixItems", "allOf", "anyOf"):
                lowered[keyword] = [self._lower(each) for each in value]
            elif keyword == "properties":
                lowered[keyword] = {name: self._lower(value[name]) for name in self._in_order(list(value))}
            elif keyword == "pattern":
                further += [{"pattern": pattern} for pattern in self._plain(value)]
            elif keyword in (*BOUNDS, "multipleOf"):
                lowered |= self._number(keyword, value)
            elif keyword in _ENFORCED and not (keyword.startswith("max") and value > _LARGEST_COUNT):
                lowered[keyword] = value
        self.exact &= not any(
            type(value) is int and abs(value) > 2**53 for value in [schema.get("const"), *schema.get("enum", ())]
        )
        if "pattern" in schema and not self._thorough:
            self._fit_lengths(lowered, further)
        if "patternProperties" in schema:
            self._add_pattern_properties(schema["patternProperties"], lowered)
        further += self._count_properties(schema)
        further += [self._lower(each) for each in self._restate(schema)]
        if self._thorough:
            further += [*self._name_properties(schema), *map(self._lower, self._restate_conditions(schema))]
        return lowered | {"allOf": [*lowered.get("allOf", ()), *further]} if further else lowered

    def _refer(self, schema: Keywords) -> str:
        """llguidance cannot join a recursive `$ref` to other keywords, so each such pair is a definition of its own."""
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = f"{DEFS}{len(self._targets)}"
            target, others = self._logic.target(schema["$ref"]), {k: v for k, v in schema.items() if k != "$ref"}
            parts = [target, others] if next(iter(schema)) == "$ref" else [others, target]
            self._targets.append({"allOf": [part for part in parts if part != {}]})
        return self._names[key]

    def _in_order(self, names: list[str]) -> list[str]:
        """llguidance fixes the order of properties, so those that have been written come first."""
        if not self._key_orders:
            return names
        self._budget.spend(len(names) + sum(map(len, self._key_orders)))
        known, likeliest = set(names), list[str]()
        for keys in self._key_orders:
            begun = [key for key in keys if key in known]
            if keys[-1].endswith(UNFINISHED) and keys[-1] != UNFINISHED:
                begun += [name for name in names if name.startswith(keys[-1][:-1]) and name not in keys][:1]
            likeliest = max(likeliest, begun, key=len)
        return list(dict.fromkeys([*likeliest, *names]))

    def _number(self, keyword: str, value: float) -> Keywords:
        if keyword == "multipleOf":
            fits = _compiles(json.dumps({"type": "number", keyword: value}))
        elif abs(value) <= _LARGEST_BOUND:
            self.exact &= float(value) == value
            fits = True
        elif keyword.endswith("aximum") == (value > 0) and abs(value) < 1e308:  # clamp it
            return {keyword: int(math.copysign(_LARGEST_BOUND, value))}
        else:
            fits = False
        self.exact &= fits
        return {keyword: value} if fits else {}

    def _plain(self, pattern: str) -> list[str]:
        """Patterns that llguidance takes, all of which a text must match."""
        if pattern not in self._patterns:
            self._budget.spend(_STEPS_IN_A_TRIAL)
            try:
                parts = [] if _takes(pattern) else lookarounds.split(self._parse(pattern))
                self._patterns[pattern] = [self._write(part) for part in parts] or [pattern]
            except ValueError as error:
                raise ValueError(f"the pattern {pattern!r:.100} is not understood: {error}") from None
        return self._patterns[pattern]

    def _parse(self, pattern: str) -> patterns.Node:
        tree, exact = patterns.parse(pattern)
        self.exact &= exact
        return tree

    def _write(self, tree: patterns.Node) -> str:
        try:
            if self._thorough and _takes(written := lookarounds.write_exactly(tree, self._pattern_budget)):
                return written
        except ValueError:
            pass
        self.exact = False
        return lookarounds.write_loosely(tree, self._budget)

    def _as_one(self, all_of: list[str]) -> str:
        if len(all_of) == 1 and _takes(all_of[0]):
            return all_of[0]
        searches = [patterns.Concat((patterns.ANY_TEXT, self._parse(pattern))) for pattern in all_of]
        looks = [patterns.Look(search, behind=False, positive=True) for search in searches[1:]]
        return self._write(patterns.Concat((patterns.START, *looks, searches[0])))

    def _fit_lengths(self, lowered: Keywords, own_patterns: list[Schema]) -> None:
        """llguidance gives up on some patterns that also have a length. That is then left to the check."""
        lengths: Keywords = {keyword: lowered[keyword] for keyword in ("minLength", "maxLength") if keyword in lowered}
        if not lengths:
            return
        self._budget.spend(_STEPS_IN_A_TRIAL)
        others = [each for part in lowered.get("allOf", ()) for each in _patterns_in(part)]
        text = {"type": "string", "allOf": [*own_patterns, *others], **lengths}
        if not _compiles(json.dumps({"anyOf": [text, {"type": "null"}]})):
            self.exact = False
            for keyword in lengths:
                del lowered[keyword]

    def _add_pattern_properties(self, given: dict[str, Schema], lowered: Keywords) -> None:
        """llguidance accepts `patternProperties` only if no key can match two of the patterns."""
        plain = {self._as_one([pattern]): each for pattern, each in given.items()}
        trial = {"allOf": [{"patternProperties": dict.fromkeys(plain, True)}, {"type": "object"}]}
        if len(plain) <= _MAX_KEY_PATTERNS and _compiles(json.dumps(trial)):
            self._budget.spend(_STEPS_IN_A_TRIAL * len(plain) ** 2)
            lowered["patternProperties"] = {pattern: self._lower(each) for pattern, each in plain.items()}
        else:
            others = lowered.get("additionalProperties", True)
            lowered["additionalProperties"] = {"anyOf": [others, *map(self._lower, given.values())]}

    def _count_properties(self, schema: Keywords) -> Iterator[Schema]:
        """llguidance counts only properties that are required or not listed, so the others are decided by a union."""
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        if not least and most is None:
            return
        required = list(dict.fromkeys(schema.get("required", ())))
        optional = [name for name in self._logic.property_names(schema) if name not in required]
        if not optional and self._thorough:
            yield {keyword: schema[keyword] for keyword in ("minProperties", "maxProperties") if keyword in schema}
            return
        self.exact = False
        if not self._thorough:
            return
        if (missing := least - len(required)) > 0 and 0 < math.comb(len(optional), missing) <= _MAX_BRANCHES:
            yield {"anyOf": [{"required": list(names)} for names in itertools.combinations(optional, missing)]}
        room = -1 if most is None else min(most - len(required), len(optional))
        if room >= 0 and math.comb(len(optional), room) <= _MAX_BRANCHES:
            yield {"anyOf": [_only([*required, *names]) for names in itertools.combinations(optional, room)]}

    def _name_properties(self, schema: Keywords) -> Iterator[Schema]:
        if "propertyNames" not in schema:
            return
        if (names := self._logic.values(schema["propertyNames"])) is not None:
            yield _only(self._in_order([name for name in names if isinstance(name, str)]))
            return
        parts = self._logic.parts(schema["propertyNames"])
        all_of = [part["pattern"] for part in parts if "pattern" in part]
        for part in parts:
            if "minLength" in part or "maxLength" in part:
                all_of.append(rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
        if all_of and "patternProperties" not in schema:
            yield {"patternProperties": {self._as_one(all_of): True}, "additionalProperties": False}

    def _restate(self, schema: Keywords) -> Iterator[Schema]:
        """Normalized schemas that stand for keywords which llguidance lacks."""
        if "oneOf" in schema:
            rest = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
            branches = self._set_apart(schema["oneOf"])
            yield {"anyOf": [{"allOf": [each, *self._close(rest, each)]} for each in branches]}
        else:
            yield from self._close(schema, True)
        if schema.get("uniqueItems") and "prefixItems" not in schema:
            values = self._logic.values(schema.get("items", True))
            yield True if values is None else {"maxItems": len(values)}
        if "unevaluatedItems" in schema and schema.keys().isdisjoint(
            ("items", "contains", "allOf", "anyOf", "oneOf", "if")
        ):
            yield {"prefixItems": [True] * len(schema.get("prefixItems", ())), "items": schema["unevaluatedItems"]}

    def _close(self, schema: Keywords, branch: Schema) -> Iterator[Schema]:
        if "unevaluatedProperties" in schema:
            whole = {"allOf": [schema, branch]}
            if not any(
                part.keys() & {"additionalProperties", "patternProperties"} for part in self._logic.parts(whole)
            ):
                yield _only(self._logic.property_names(whole), others=schema["unevaluatedProperties"])

    def _restate_conditions(self, schema: Keywords) -> Iterator[Schema]:
        if "not" in schema:
            yield self._logic.negate(schema["not"], schema)
        if "if" in schema:
            met = {"allOf": [schema["if"], schema.get("then", True)]}
            yield {"anyOf": [met, {"allOf": [self._logic.negate(schema["if"], schema), schema.get("else", True)]}]}
        if "contains" in schema and 0 < (count := schema.get("minContains", 1)) <= _CONTAINED_WITHIN:
            choices = list(itertools.combinations(range(_CONTAINED_WITHIN), count))[:_MAX_BRANCHES]
            lists = [
                [place not in places or schema["contains"] for place in range(places[-1] + 1)] for places in choices
            ]
            yield {"anyOf": [{"prefixItems": items, "minItems": len(items)} for items in lists]}

    def _set_apart(self, branches: list[Schema]) -> list[Schema]:
        """The branches of a `oneOf`, changed so that no value fits two."""
        if (tag := self._logic.tag(branches)) is not None:
            return [_requiring(branch, tag) for branch in branches]
        if not self._thorough or len(branches) > _MAX_RIVALS:
            return branches
        apart: list[Schema] = []
        for place, branch in enumerate(branches):
            rivals = [
                each for each in branches[:place] + branches[place + 1 :] if self._logic.may_overlap(branch, each)
            ]
            apart.append({"allOf": [branch, *(self._logic.negate(rival, branch) for rival in rivals)]})
        return apart


def _only(names: Sequence[str], others: Schema = False) -> Keywords:
    return {"properties": dict.fromkeys(names, True), "additionalProperties": others}


def _requiring(schema: Schema, name: str) -> Schema:
    if not isinstance(schema, dict):
        return schema
    for keyword in ("oneOf", "anyOf"):
        if keyword in schema:
            return schema | {keyword: [_requiring(branch, name) for branch in schema[keyword]]}
    return schema | {"required": list(dict.fromkeys([*schema.get("required", ()), name]))}


def _patterns_in(lowered: Schema) -> list[Schema]:
    parts = lowered.get("allOf", ()) if isinstance(lowered, dict) else ()
    return [part for part in parts if isinstance(part, dict) and "pattern" in part]


def _takes(pattern: str) -> bool:
    return _compiles(json.dumps({"anyOf": [{"type": "string", "pattern": pattern}, {"type": "null"}]}))


@functools.lru_cache(64)
def _compiles(schema: str) -> bool:
    """Whether llguidance accepts a schema. Only for shallow ones."""
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
