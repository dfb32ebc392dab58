"""The bodies of requests, and the engine's options that they stand for. What the engine checks is left to it."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from warploom.engine.inputs import SEEDS
from warploom.ops.sample.choice import MOST_TOP
from warploom.server.errors import ApiError

MOST_SAMPLES, MOST_TOOLS, MOST_STOPS, LONGEST_STOP, MOST_TOKEN_IDS = 128, 128, 32, 256, 1024
MOST_ENTRIES = 2**23  # of a reply: its logprobs, with the top ones, or else what it echoes

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would make a million errors
Object = dict[str, Any]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Top = Annotated[int, Field(ge=0, le=MOST_TOP)]
Bias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]

_SAME_NAMES = "temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "stop_token_ids"


class Body(BaseModel):
    """A field that is not listed is refused, unless it is null, which always stands for one that is left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which no client reads


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    schema_: Object = Field({}, alias="schema")
    strict: bool = True  # it is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def enforced(self) -> Object | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'response_format must have json_schema if its type is "json_schema", and only then'
            raise ApiError(400, message, "response_format")
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Addressed(Body):
    model: str | None = None


class Generation(Addressed):
    n: int = Field(1, ge=1, le=MOST_SAMPLES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Bias | None = Field(None, max_length=MOST_TOKEN_IDS)
    seed: int | None = Field(None, ge=-SEEDS // 2, lt=SEEDS)
    stop: Stop | Annotated[Items[Stop], Field(max_length=MOST_STOPS)] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    # Beyond OpenAI's API.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Items[int] | None = Field(None, max_length=MOST_TOKEN_IDS)
    ignore_eos: bool = False
    regex: str | None = None

    def options(self) -> Object:
        """Only those that are given, so that the others come from the model's generation_config."""
        options = {name: getattr(self, name) for name in (*_SAME_NAMES, "top_p", "stop", "regex", "ignore_eos")}
        bias = {int(token): value for token, value in (self.logit_bias or {}).items()}
        options |= {
            "n": self.n,
            "seed": self.seed and self.seed % SEEDS,
            "logit_bias": None if self.logit_bias is None else bias,
            "json_schema": self.response_format and self.response_format.enforced(),
        }
        options = {name: value for name, value in options.items() if value is not None}
        if self.top_k is not None:
            options["top_k"] = self.top_k if self.top_k > 0 else None
        if self.top_p == 0:  # which keeps the likeliest token alone
            options |= {"top_p": None, "top_k": 1}
        return options


class Completion(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Top | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def entries(self, context: int) -> int:
        """The most that a choice of each prompt adds to the reply, beyond its text."""
        echoed = sum(map(len, self.prompts)) if self.echo else 0
        if self.logprobs is None:
            return echoed
        return (echoed + len(self.prompts) * min(self.max_tokens, context)) * (1 + self.logprobs)

    def options(self) -> Object:
        options = super().options() | {"max_new_tokens": self.max_tokens or 1}  # for 0, the reply drops the token
        if self.logprobs is not None:
            options |= {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return options


class Message(Body):
    model_config = ConfigDict(extra="allow")

    role: str = Field(examples=["user"])
    content: str | Items[Object] | None = None


class Conversation(Addressed):
    messages: Items[Message]
    tools: Items[Object] | None = Field(None, max_length=MOST_TOOLS)
    reasoning_effort: str | None = None
    chat_template_kwargs: Object = {}

    def turns(self) -> list[Object]:
        return [dict(message) for message in self.messages]

    def template(self) -> Object:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return {"tools": self.tools or None, "template_options": self.chat_template_kwargs | effort}


class Chat(Generation, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = ["text"]
    # These would change no answer.
    store: bool = False
    metadata: Object | None = None
    prediction: Object | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    def entries(self, context: int) -> int:
        """The most logprobs that a choice has."""
        most = min(self.max_completion_tokens or self.max_tokens or context, context)
        return most * (1 + self.top_logprobs) if self.logprobs else 0

    def options(self) -> Object:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = super().options() | self.template()
        options |= {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        options["max_new_tokens"] = self.max_completion_tokens or self.max_tokens
        return options | ({"logprobs": self.top_logprobs} if self.logprobs else {})


class Tokenize(Conversation):
    """Of a prompt, or else of messages."""

    messages: Items[Message] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default for a prompt; a template writes its own


class Detokenize(Addressed):
    tokens: Items[Annotated[int, Field(ge=0)]]
