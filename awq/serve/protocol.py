"""The bodies of requests. A field that isn't declared here is refused, and a null is a field left out."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from awq.serve import settings
from awq.serve.errors import ApiError

Item = TypeVar("Item")
Items = Annotated[
    list[Item], Field(fail_fast=True)
]  # or a long list would make as many errors, each of which takes time
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Stop = Annotated[str, Field(min_length=1, max_length=settings.MAX_STOP_LENGTH)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
TopLogprobs = Annotated[int, Field(ge=0, le=settings.MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the official client adds it to a reply, which is then sent back


class PastCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0  # left from streaming


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None  # as `parsed_arguments`

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ToolName(Fields):
    name: Name


class ToolFunction(ToolName):
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: ToolFunction


class NamedTool(Fields):
    type: Literal["function"]
    function: ToolName


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the schema is kept to either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Fields):
    """What both endpoints take. A sampling setting that is None comes from the model's generation config."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=settings.MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Stop], Field(max_length=settings.MAX_STOPS)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=settings.MAX_BIASES)
    ] = {}
    response_format: ResponseFormat = ResponseFormat()
    # Labels, which ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = {}
    # Beyond OpenAI's, and spelled as in vLLM or llama.cpp.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    grammar: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatBody(Body):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=settings.MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[Items[Tool], Field(max_length=settings.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: Items[Literal["text"]] = []


class CompletionBody(Body):
    prompt: Annotated[
        list[Annotated[str | Items[int], Field(union_mode="left_to_right")]],
        Field(min_length=1, max_length=settings.MAX_CHOICES),
    ]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt


Kind = TypeVar("Kind", bound=Body)


def read_json(text: bytes | str, what: str, param: str | None = None) -> dict[str, Any]:
    """A JSON object, within the limits on nesting and keys."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"{what} isn't JSON in UTF-8, or is nested too deeply: {error}.", param) from None
    if not isinstance(value, dict):
        raise ApiError(400, f"{what} must be a JSON object.", param)
    level: list[Any] = [value]
    for _ in range(settings.MAX_NESTING):
        if any(len(each) > settings.MAX_KEYS for each in level if isinstance(each, dict)):
            raise ApiError(400, f"{what} has an object of more than {settings.MAX_KEYS} keys. Send fewer.", param)
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [member for each in members for member in each if isinstance(member, dict | list)]):
            return value
    raise ApiError(400, f"{what} is nested more than {settings.MAX_NESTING} deep. Flatten it.", param)


def read_body(kind: type[Kind], body: bytes) -> Kind:
    return check_fields(kind, read_json(body.removeprefix(codecs.BOM_UTF8), "The body"))


def check_fields(kind: type[Kind], fields: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(str(step)[:64] for step in first["loc"])
        if first["type"] == "extra_forbidden":
            raise ApiError(
                400, f"This server can't honour `{param}`. Leave it out.", param, "unsupported_parameter"
            ) from None
        raise ApiError(400, f"`{param}` can't be used. {first['msg']}.", param, "invalid_value") from None
