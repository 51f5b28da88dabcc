"""From a request's body to the engine's requests, with every refusal made before any work is queued."""

import inspect
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import llguidance

from awq.engine.request import Request, SamplingParams
from awq.errors import InputError
from awq.hf.text.prompt import ChatEncoder
from awq.hf.text.stream import special_tokens
from awq.serve import settings
from awq.serve.dialects import BARE, AnswerParser, Dialect, dialect_of, reasoning_tags_of
from awq.serve.errors import ApiError
from awq.serve.grammar import GrammarState, GrammarWriter, grammar_tokenizer
from awq.serve.protocol import Body, ChatBody, ChatMessage, CompletionBody, NamedTool, ToolFunction, read_json
from awq.serve.settings import ModelFacts

COMPLETION_TOKENS = 16  # OpenAI's default; a chat's answer may fill the context
SEED_STEP = 0x9E3779B97F4A7C15  # between the seeds of a prompt's `n` answers, so that they aren't the next seed's
SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Order:
    """All that the engine is asked for one request over HTTP, and how its answers are to be read."""

    body: Body
    model: str
    requests: list[Request]  # for each prompt, its `n` answers
    grammar: str | None
    hidden: frozenset[int]  # the tokens that give no text
    make_parser: Callable[[], AnswerParser] | None = None


class Preparer:
    """Its methods may take a while, and may run in several threads."""

    def __init__(self, tokenizer: Any, facts: ModelFacts) -> None:
        self.tokenizer, self.facts, self._chats = tokenizer, facts, ChatEncoder(tokenizer)
        self.byte_tokenizer = grammar_tokenizer(tokenizer, facts.vocabulary, facts.stop_tokens)
        self._added = {entry.content: token for token, entry in tokenizer.added_tokens_decoder.items()}
        self._special = special_tokens(tokenizer) | facts.stop_tokens
        self._dialect, self._tags = dialect_of(self._chats.source), reasoning_tags_of(self._chats.source)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {"messages", "raise_exception", "strftime_now", *arguments, *tokenizer.special_tokens_map}

    def completion(self, body: CompletionBody) -> Order:
        prompts = [
            self._checked(
                self.tokenizer(self._short(each, "prompt"), verbose=False)["input_ids"]
                if isinstance(each, str)
                else each,
                "prompt",
            )
            for each in body.prompt
        ]
        most = COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        requests = self._requests(body, prompts, most, body.logprobs, body.echo and body.logprobs is not None)
        grammar = self._grammar(body, lambda writer: writer.grammar("", self._formatted(body, writer)))
        return Order(body, self._model(body), requests, grammar, self._special)

    def chat(self, body: ChatBody) -> Order:
        if not self._chats.source:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if body.max_tokens == 0 or len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "Give `max_completion_tokens` or `max_tokens`, of at least 1.", "max_tokens")
        tools, dialect = self._tools(body)
        try:
            text = self._chats.render([_for_template(message) for message in body.messages], **self._variables(body))
            prompt = self._checked(self._chats.tokens(self._short(text, "messages")), "messages")
        except InputError as error:
            raise ApiError(400, str(error), "messages") from None

        # A template may open the reasoning itself, or close an empty one.
        is_open, is_closed = (text.rstrip().endswith(tag) for tag in self._tags) if self._tags else (False, False)
        tags = None if is_closed else self._tags
        markers = (*(tags or ()), *((dialect.opener, dialect.closer, *dialect.markers) if dialect else ()))
        most, logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
        return Order(
            body=body,
            model=self._model(body),
            requests=self._requests(body, [prompt], most or self.facts.context, logprobs, False),
            grammar=self._grammar(body, partial(self._chat_grammar, body, tools, dialect, tags, is_open)),
            hidden=self._special - {self._added.get(marker) for marker in markers},
            make_parser=partial(AnswerParser, tags, is_open, dialect, {tool.name: tool.parameters for tool in tools}),
        )

    def _model(self, body: Body) -> str:
        if (name := body.model or next(iter(self.facts.adapters))) not in self.facts.adapters:
            served = ", ".join(map(repr, self.facts.adapters))
            raise ApiError(404, f"There is no model {name[:100]!r} here. Ask for {served}.", "model", "model_not_found")
        return name

    def _requests(
        self, body: Body, prompts: list[list[int]], most: int, logprobs: int | None, scores_prompt: bool
    ) -> list[Request]:
        facts, biases = self.facts, {int(token): bias for token, bias in body.logit_bias.items()}
        if len(prompts) * body.n > settings.MAX_CHOICES:
            raise ApiError(400, f"A request may ask for {settings.MAX_CHOICES} answers. Send several.", "n")
        if max(biases, default=0) >= facts.vocabulary:
            raise ApiError(400, f"`logit_bias` names a token past the model's {facts.vocabulary}.", "logit_bias")
        if body.min_tokens > most or (body.min_tokens and body.stop):
            raise ApiError(400, "`min_tokens` can't be above `max_tokens`, or go with `stop`.", "min_tokens")
        given = {name: value for name in SAMPLING if (value := getattr(body, name)) is not None}
        sampling: dict[str, Any] = SAMPLING | facts.sampling | given
        sampling |= {"top_k": max(sampling["top_k"], 0), "logit_bias": biases}
        sampling |= {"presence_penalty": body.presence_penalty, "frequency_penalty": body.frequency_penalty}
        return [
            Request(
                prompt=prompt,
                max_new_tokens=max(most, 1),  # the step that scores a prompt also samples
                sampling=SamplingParams(
                    **sampling, seed=random.getrandbits(64) if body.seed is None else body.seed + copy * SEED_STEP
                ),
                stop_tokens=frozenset() if body.ignore_eos else facts.stop_tokens,
                min_new_tokens=body.min_tokens,
                logprobs=logprobs,
                scores_prompt=scores_prompt,
                adapter=facts.adapters[self._model(body)],
            )
            for prompt in prompts
            for copy in range(body.n)
        ]

    def _short(self, text: str, param: str) -> str:
        if len(text) > settings.MAX_CHARACTERS_A_TOKEN * self.facts.context:
            raise self._too_long(f"{len(text)} characters", param)
        return text

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError(400, "The prompt is empty. Give some text.", param)
        if len(tokens) >= self.facts.context:
            raise self._too_long(f"{len(tokens)} tokens", param)
        if min(tokens) < 0 or max(tokens) >= self.facts.vocabulary:
            raise ApiError(400, f"The prompt has a token outside the model's {self.facts.vocabulary}.", param)
        return tokens

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"The prompt has {size}, and the model's context holds {self.facts.context} tokens. Shorten it."
        return ApiError(400, message, param, "context_length_exceeded")

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        variables: dict[str, Any] = dict(body.chat_template_kwargs)
        if reserved := sorted(variables.keys() & self._reserved):
            raise ApiError(400, f"`chat_template_kwargs` can't set `{reserved[0]}`.", "chat_template_kwargs")
        if body.reasoning_effort is not None:
            variables["reasoning_effort"] = body.reasoning_effort
        if body.tools and body.tool_choice != "none":
            functions = (tool.function.model_dump(exclude={"strict"}, exclude_none=True) for tool in body.tools)
            variables["tools"] = [
                {"type": "function", "function": {"name": "", "description": ""} | each} for each in functions
            ]
        for name in (name for name in variables if not self._chats.reads(name)):
            message = f"This model's chat template doesn't read `{name[:64]}`. Leave it out."
            raise ApiError(
                400,
                message,
                "chat_template_kwargs" if name in body.chat_template_kwargs else name,
                "unsupported_parameter",
            )
        return variables

    def _tools(self, body: ChatBody) -> tuple[list[ToolFunction], Dialect | None]:
        """The tools that may be called, and how their calls are written."""
        choice, tools = body.tool_choice, [tool.function for tool in body.tools]
        if isinstance(choice, NamedTool):
            tools = [tool for tool in tools if tool.name == choice.function.name]
        if not tools and choice not in ("none", "auto"):
            raise ApiError(400, "`tool_choice` asks for a tool that `tools` doesn't have.", "tool_choice")
        if not tools or choice == "none":
            return [], None
        if self._dialect is None and choice == "auto" and self._chats.reads("tools"):
            message = "This model's calls of tools can't be parsed. Set `tool_choice` to \"required\", or to one tool."
            raise ApiError(400, message, "tool_choice", "unsupported_parameter")
        return tools, self._dialect or BARE

    def _grammar(self, body: Body, write: Callable[[GrammarWriter], str]) -> str | None:
        is_written = body.response_format.type != "text" or (isinstance(body, ChatBody) and _constrains_calls(body))
        if body.grammar is None and not is_written:
            return None
        param = (
            "grammar"
            if body.grammar is not None
            else "tools"
            if body.response_format.type == "text"
            else "response_format"
        )
        if self.byte_tokenizer is None:
            raise ApiError(400, "Schemas and grammars can't be used with this model's tokenizer.", param)
        if (body.grammar is not None and is_written) or body.min_tokens or body.ignore_eos:
            raise ApiError(400, "An answer takes one of a grammar, a schema, `min_tokens` and `ignore_eos`.", param)
        text = write(GrammarWriter(self.byte_tokenizer, self._added)) if body.grammar is None else body.grammar
        if len(text.encode()) > settings.MAX_GRAMMAR_BYTES:
            raise ApiError(400, f"A grammar and its schemas may have {settings.MAX_GRAMMAR_BYTES} bytes.", param)
        try:
            grammar = text if body.grammar is None else llguidance.grammar_from("grammar", text)
            GrammarState(self.byte_tokenizer, grammar, self.facts.vocabulary).mask()
        except ValueError as error:
            raise ApiError(400, str(error)[:500], param) from None
        return grammar

    def _formatted(self, body: Body, writer: GrammarWriter) -> list[str]:
        """What the answer's content may be, if `response_format` says."""
        kind, named = body.response_format.type, body.response_format.json_schema
        if (kind == "json_schema") != (named is not None):
            raise ApiError(400, "`json_schema` goes with the type of that name, and only with it.", "response_format")
        return [] if kind == "text" else [writer.json(named.schema_ if named else {"type": "object"})]

    def _chat_grammar(
        self,
        body: ChatBody,
        tools: Sequence[ToolFunction],
        dialect: Dialect | None,
        tags: tuple[str, str] | None,
        is_open: bool,
        writer: GrammarWriter,
    ) -> str:
        answers = self._formatted(body, writer)
        if dialect is not None:
            is_free = body.tool_choice == "auto" and not answers
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
            answers = [writer.prose(dialect)] if is_free else answers if body.tool_choice == "auto" else []
            answers.append(writer.calls(dialect, tools, several, after_prose=is_free))
        return writer.grammar(writer.reasoning(tags, is_open) if tags else "", answers)


def _constrains_calls(body: ChatBody) -> bool:
    is_strict = any(tool.function.strict for tool in body.tools) or not body.parallel_tool_calls
    return bool(body.tools) and body.tool_choice != "none" and (body.tool_choice != "auto" or is_strict)


def _for_template(message: ChatMessage) -> dict[str, Any]:
    """As transformers' templates take it: with a string for its content, and objects for its calls' arguments."""
    spelled = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    spelled["role"] = "system" if message.role == "developer" else message.role
    spelled["content"] = "\n".join(part.text for part in message.content)
    for call in message.tool_calls:
        arguments = read_json(call.function.arguments or "{}", "The `arguments` of a tool's call", "messages")
        function = {"name": call.function.name, "arguments": arguments}
        spelled.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    return spelled
