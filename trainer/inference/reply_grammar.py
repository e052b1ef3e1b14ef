"""The grammar of a reply: reasoning, then an answer or tool calls, in the template's own frames."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence

from ..core.errors import UserError
from ..data.text.call_syntax import (
    ID,
    ID_PATTERN,
    NAME,
    CallSyntax,
    Functions,
    JsonArguments,
    JsonCall,
    KeywordArguments,
)
from ..data.text.chat_template import ChatTemplate, any_of
from ..data.text.reply_format import ReplyFormat
from ..data.text.schemas import Schema, branches, properties_of
from .grammar import Grammar, compile_grammar, json_rule, read_schema, vocabulary
from .settings import Sampling

# White space is limited, or a model might write nothing else.
_SPACE = r"/[ \n]{0,2}/"
_ANY = "(?s:.*)"
_SEPARATORS = {"item_separator": ", ?", "key_separator": ": ?"}
_MAX_KEYWORDS = 128  # Each nests a rule, and llguidance reads rules by recursion.
_DEFINITIONS = {"$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", *_DEFINITIONS}


@dataclasses.dataclass(frozen=True)
class ReplyRules:
    """What a reply may hold."""

    functions: Functions
    strict: Collection[str]
    """The functions whose schemas are enforced."""
    must_call: bool
    is_parallel: bool
    answer_schema: Schema | str | None
    in_reasoning: bool
    """The prompt has opened the reasoning."""
    may_reason: bool


def reply_grammar(
    form: ReplyFormat, rules: ReplyRules, template: ChatTemplate, sampling: Sampling
) -> Grammar:
    return compile_grammar(_Builder(form, rules, template).lark(sampling), template.tokenizer)


class _Builder:
    """Its methods return expressions in llguidance's dialect of Lark."""

    def __init__(self, form: ReplyFormat, rules: ReplyRules, template: ChatTemplate) -> None:
        self._form, self._rules, self._template = form, rules, template
        self._syntax = form.calls if rules.functions else None
        self._names: dict[str, str] = {}
        # llguidance lets no text stand for a special token, so those go by their ids.
        tokens, added = vocabulary(template.tokenizer), template.tokenizer.added_ids
        fixed = "\0".join(form.markers(with_calls=True))
        self._ids = {t: n for t, n in added.items() if t in fixed and tokens.is_special_token(n)}
        self._special = re.compile(f"({any_of(tuple(self._ids)).pattern})")

    def lark(self, sampling: Sampling) -> str:
        # llguidance itself allows the tokenizer's EOS, but a template may end turns otherwise.
        own = self._template.tokenizer.eos_ids
        markers = self._template.stop, self._form.call_ending
        endings = [f"<[{n}]>" for n in sampling.eos_ids or () if n not in own]
        endings += [self._fixed(text) for text in sampling.stop_strings if text in markers]
        start = f"{self._reasoning()} {self._after_reasoning()} {_optional(*endings)}"
        return "\n".join([f"start: {start}", *(f"{n}: {body}" for body, n in self._names.items())])

    def _reasoning(self) -> str:
        frame, rules = self._form.reasoning, self._rules
        if not frame or not (rules.may_reason or rules.in_reasoning):
            return ""
        text = _without(frame.close) if rules.may_reason else ""
        rest = self._fixed(frame.close + self._form.header, text)
        return (
            rest if rules.in_reasoning else _optional(f"{self._fixed(frame.open, _SPACE)} {rest}")
        )

    def _after_reasoning(self) -> str:
        form, rules, syntax = self._form, self._rules, self._syntax
        calls = [self._calls(_SPACE)] if syntax else []
        if rules.must_call:
            return calls[0]
        if rules.answer_schema is not None:
            answer = self._rule(json_rule(read_schema(rules.answer_schema)))
            opening = self._fixed("".join(form.answer_opens[:1]), _SPACE)
            return _either(*calls, f"{opening} {answer}")
        assert syntax
        if form.reasoning and form.answer_opens:
            text = _without(form.reasoning.close)
            opening = _either(*(self._fixed(each, _SPACE) for each in form.answer_opens))
            more = _optional(f"{self._fixed(form.header)} {calls[0]}")
            closed = f"{self._fixed(form.reasoning.close, text)} {more}"
            return _either(*calls, f"{opening} {_either(self._fixed('', text), closed)}")
        starts = [*syntax.starts(rules.functions), *(form.reasoning or ())]
        text = f"/{_ANY}/ & ~/\\s*({'|'.join(map(_escape, starts))}){_ANY}/"
        if syntax.trigger:
            text = f"{text} & {_without(syntax.trigger)}"
            calls = [self._calls(text)]
        return _either(self._fixed("", text), *calls)

    def _calls(self, before: str) -> str:
        syntax = self._syntax
        assert syntax
        if syntax.opens == ("",):  # The text before a call is one lexeme with the call's start.
            opening, call = "", self._call(syntax, before)
        else:
            opening = _either(*(self._fixed(text, before) for text in syntax.opens))
            call = self._call(syntax)
        more = ""
        if self._rules.is_parallel and syntax.separator is not None:
            more = f"({self._fixed(syntax.separator)} {self._call(syntax)})*"
        return self._rule(f"{opening} {call} {more} {self._fixed(syntax.close)}")

    def _call(self, syntax: CallSyntax, before: str = "") -> str:
        options, body = [], syntax.body
        for name, given in self._rules.functions.items():
            is_strict = name in self._rules.strict
            schema = _object_schema(name, given) if is_strict else {"type": "object"}
            # The name comes first and alone, so that the parser follows one option per function.
            head = name
            match body:
                case JsonCall():
                    head = body.before_name + name + body.after_name
                    ends = map(self._fixed, (body.after_arguments + body.tail).split(ID))
                    rest = f"{self._json(schema)} {f' /{ID_PATTERN}/ '.join(ends)}"
                case JsonArguments():
                    middle = _either(*(self._fixed(t.replace(NAME, name)) for t in body.after_name))
                    rest = f"{self._rule(middle)} {self._json(schema)} {self._fixed(body.tail)}"
                case KeywordArguments():
                    rest = self._keywords(body, name, schema if is_strict else _types_only(given))
            options.append(f"{self._fixed(head, before)} {rest}")
        return self._rule(_either(*options))

    def _keywords(self, body: KeywordArguments, name: str, schema: Schema) -> str:
        """The arguments in the schema's order."""
        _allow_only(schema, name, "properties", "required", "additionalProperties")
        required = schema.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise UserError(f"The parameters of '{name}' need a list of names as 'required'.")
        properties = properties_of(schema)
        unlisted = schema.get("additionalProperties", True)
        properties = properties | {key: unlisted for key in required if key not in properties}
        if len(properties) > _MAX_KEYWORDS:
            raise UserError(f"'{name}' has more than {_MAX_KEYWORDS} parameters.")
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            raise UserError(f"In the parameters of '{name}', a $ref must point into $defs.")
        first = body.first.replace(NAME, name)
        # What may follow from each key on: at the call's start, and after another argument.
        at_start, later = self._fixed(body.empty.replace(NAME, name)), self._fixed(body.tail)
        for key, value in reversed(properties.items()):
            is_optional = key not in required
            one, other = (
                f"{self._keyword(body, lead + key, name, value, schema)} {later}"
                for lead in (first, body.between)
            )
            at_start = self._rule(_either(one, *[at_start] * is_optional))
            later = self._rule(_either(other, *[later] * is_optional))
        return at_start

    def _keyword(
        self, body: KeywordArguments, lead: str, name: str, schema: object, root: Schema
    ) -> str:
        def as_json(schema: object) -> str:
            whole = {key: root[key] for key in _DEFINITIONS & root.keys()} | {"allOf": [schema]}
            opening, closing = self._fixed(lead + body.other.open), self._fixed(body.other.close)
            return f"{opening} {self._json(whole)} {closing}"

        kinds = branches(schema, root)
        if not body.strings or all(kind.get("type", "string") != "string" for kind in kinds):
            return as_json(schema)
        frame, options = body.strings[-1], []
        ends = [self._template.units(frame.close.strip())[0]]
        ends += [each.open.removeprefix(frame.open) for each in body.strings[:-1]]
        for kind in kinds:
            if kind.get("type", "string") == "string":
                text = " & ".join([*_string_limits(name, kind), *map(_without, ends)])
                options.append(f"{self._fixed(lead + frame.open)} {self._fixed(frame.close, text)}")
            else:
                options.append(as_json(kind))
        return _either(*options)

    def _json(self, schema: Schema) -> str:
        return self._rule(json_rule(schema, **_SEPARATORS))

    def _fixed(self, text: str, before: str = "") -> str:
        """`text`, after anything that the terminal `before` matches. The two are one lexeme: the
        lexer is greedy, and would give the start of a marker to the text before it."""
        pieces = self._special.split(text)
        parts = [
            f"<[{self._ids[piece]}]>" if n % 2 else piece and json.dumps(piece, ensure_ascii=False)
            for n, piece in enumerate(pieces)
        ]
        if before:
            parts[0] = self._rule(f"({before}) {parts[0]}", "TEXT")
        return " ".join(parts)

    def _rule(self, body: str, kind: str = "rule") -> str:
        """Lark takes a name in capitals for a terminal's."""
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")


def _object_schema(name: str, parameters: Schema) -> Schema:
    if parameters.get("type", "object") != "object":
        raise UserError(f"The parameters of '{name}' must have the type 'object'.")
    return read_schema(parameters) | {"type": "object"}


def _types_only(schema: Schema) -> Schema:
    """For a function that is not strict. Keyword arguments still need their names and types."""
    return {
        "properties": {
            key: {"anyOf": [{"type": k["type"]} if "type" in k else {} for k in kinds] or [{}]}
            for key, value in properties_of(read_schema(schema)).items()
            for kinds in [branches(value, schema)]
        }
    }


def _string_limits(name: str, schema: Schema) -> Sequence[str]:
    if "const" in schema:
        return [f"/{_escape(str(schema['const']))}/"]
    _allow_only(schema, name, "minLength", "maxLength")
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if not (type(least) is int and (most is None or type(most) is int)):
        raise UserError(f"The parameters of '{name}' need whole numbers as lengths.")
    return [f"/(?s:.{{{least},{'' if most is None else most}}})/"]


def _allow_only(schema: Schema, name: str, *keywords: str) -> None:
    for keyword in schema.keys() - {"type", *keywords, *_ANNOTATIONS}:
        raise UserError(
            f"'{keyword:.80}' in the parameters of '{name}' cannot be enforced, because this chat "
            "template does not write arguments as JSON."
        )


def _without(marker: str) -> str:
    return f"/{_ANY}/ & ~/{_ANY}{_escape(marker)}{_ANY}/"


def _escape(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _either(*options: str) -> str:
    return f"({' | '.join(options)})"


def _optional(*options: str) -> str:
    return f"{_either(*options)}?" if options else ""
