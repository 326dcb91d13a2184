"""Encode prompts with the model's chat template."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from types import MappingProxyType
from typing import Any

from polycone.core.defaults import TEMPLATE_DATE
from polycone.core.errors import MeasurementError, summarize_error
from polycone.engine.attention.prefix_tree import get_shared_prefix_length
from polycone.engine.model import Model
from polycone.prompts.contexts import fold_system_prompt, shorten_document
from polycone.prompts.sample import Chat, Sample, to_chat

# transformers passes no functions to a template, so a macro overrides `strftime_now` with a fixed date.
_FIXED_DATE_MACRO = "{{% macro strftime_now(format) %}}{{{{ format{} }}}}{{% endmacro %}}\n".format(
    "".join(
        f"|replace('%{code}', '{text}')|replace('%-{code}', '{text.lstrip('0') or 0}')"
        for code in "aAbBdHIjmMpSyY"
        for text in [TEMPLATE_DATE.strftime(f"%{code}")]
    )
)
NO_THINKING: Mapping[str, Any] = MappingProxyType({"enable_thinking": False})
"""Template arguments that disable reasoning, so that the answer starts at the measured token."""
_SENTINEL = "polycone"
_ENCODE_BATCH_SIZE = 256  # the tokenizer allocates much more than the ids for each text in a batch


def encode_prompts(
    model: Model,
    prompts: Sequence[str | Sample],
    *,
    system: str | None = None,
    template_args: Mapping[str, Any] = NO_THINKING,
    reserved_tokens: int = 0,
) -> list[list[int]]:
    """Render and tokenize prompts, without truncation.

    Args:
        model: Provides the tokenizer, the chat template and the context length.
        prompts: User messages, or samples with their own messages and tools.
        system: The system prompt, if any.
        template_args: Keyword arguments for the chat template.
        reserved_tokens: The number of output tokens that must fit in the context after each prompt.

    Returns:
        The token ids of each prompt, ending with the generation prompt.

    Raises:
        MeasurementError: The template fails, or a prompt exceeds the context or has no valid token ids.
    """
    encoded = []
    if any(isinstance(prompt, Sample) and prompt.context for prompt in prompts) and not _has_system_role(
        model, template_args
    ):
        prompts = [fold_system_prompt(prompt) if isinstance(prompt, Sample) else prompt for prompt in prompts]
    for tools, group in groupby(prompts, lambda prompt: () if isinstance(prompt, str) else prompt.tools):
        chats = [to_chat(prompt, system) for prompt in group]
        arguments = {**template_args, "tools": list(tools)} if tools else template_args
        for start in range(0, len(chats), _ENCODE_BATCH_SIZE):
            encoded += _encode_chats(model, chats[start : start + _ENCODE_BATCH_SIZE], arguments)
    context, vocab_size = model.context_length, getattr(model.config, "vocab_size", None) or len(model.tokenizer)
    for index, prompt in enumerate(prompts):
        while len(encoded[index]) + reserved_tokens > context and isinstance(prompt, Sample):
            if prompt is (prompt := shorten_document(prompt)):
                break
            (encoded[index],) = _encode_chats(model, [to_chat(prompt, system)], template_args)
        ids = encoded[index]
        excerpt = repr(to_chat(prompt, system)[-1]["content"][:40])
        if len(ids) + reserved_tokens > context:
            answer_clause = f" and {reserved_tokens} for its answer" if reserved_tokens else ""
            reason = f"a prompt needs {len(ids)} tokens{answer_clause}, past the model's context of {context}"
            raise MeasurementError(reason, where=excerpt)
        if not ids or max(ids) >= vocab_size:
            raise MeasurementError("the tokenizer gives no usable ids for a prompt", where=excerpt)
    return encoded


def _has_system_role(model: Model, template_args: Mapping[str, Any]) -> bool:
    try:
        return bool(_render_chats(model, [to_chat(_SENTINEL, _SENTINEL)], template_args))
    except MeasurementError:
        return False


def _encode_chats(model: Model, chats: list[Chat], template_args: Mapping[str, Any]) -> list[list[int]]:
    texts = _render_chats(model, chats, template_args)
    # A template emits its own BOS token; the tokenizer must not add a second.
    return model.tokenizer(texts, add_special_tokens=model.tokenizer.chat_template is None, verbose=False)["input_ids"]


def _render_chats(model: Model, chats: list[Chat], template_args: Mapping[str, Any]) -> list[str]:
    tokenizer, arguments = model.tokenizer, dict(template_args)
    if tokenizer.chat_template is None:
        texts = ["\n\n".join(message["content"] for message in chat) for chat in chats]
    else:
        if get_template_date(model):
            arguments["chat_template"] = _FIXED_DATE_MACRO + tokenizer.get_chat_template(tools=arguments.get("tools"))
        render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False, **arguments)
        try:
            texts = render(list(map(_select_content_format(render, chats), chats)))
        except MeasurementError:
            raise
        except Exception as error:  # a template is a program, and can raise any exception
            detail = summarize_error(error)
            raise MeasurementError("the chat template failed", where=model.checkpoint.name, detail=detail) from error
    if any(str(tool.get("function", tool).get("name", "")) not in texts[0] for tool in arguments.get("tools") or ()):
        raise MeasurementError("the chat template leaves out the tools that a prompt offers")
    return texts


def get_template_prefix(model: Model, system: str | None, template_args: Mapping[str, Any]) -> list[int]:
    """Return the token ids that precede every user message, given the `system` prompt and `template_args`."""
    sequences = _encode_chats(model, [to_chat(word, system) for word in ("a", "The")], template_args)
    # The last shared token is excluded, because it can merge with the start of a prompt.
    return sequences[0][: max(0, get_shared_prefix_length(sequences) - 1)]


def get_turn_separator(model: Model, template_args: Mapping[str, Any]) -> str:
    """Return the text between an assistant message and the next user message, or "" if the template has none."""
    chat = [{"role": role, "content": f"{_SENTINEL}{turn}"} for turn, role in enumerate(("user", "assistant", "user"))]
    try:
        (text,) = _render_chats(model, [chat], template_args)
    except MeasurementError:
        return ""
    return text.partition(f"{_SENTINEL}1")[2].partition(f"{_SENTINEL}2")[0]


def _to_content_parts(chat: Chat) -> list[dict[str, Any]]:
    return [{"role": message["role"], "content": [{"type": "text", "text": message["content"]}]} for message in chat]


def _select_content_format(render: Callable[..., str], chats: list[Chat]) -> Callable[[Chat], Any]:
    """Return the converter that the template needs. Multimodal templates may silently drop string content."""
    has_system = any(chat[0]["role"] == "system" for chat in chats)
    probe_chat = to_chat(f"{_SENTINEL}user", f"{_SENTINEL}system" if has_system else None)
    failure: Exception = MeasurementError("the chat template leaves out the prompt or the system prompt")
    for convert in (list, _to_content_parts):
        try:
            text = render(convert(probe_chat))
        except Exception as error:
            failure = error if convert is list else failure
            continue
        if all(message["content"] in text for message in probe_chat) and "'type': 'text'" not in text:
            return convert
    raise failure


def get_template_date(model: Model) -> str | None:
    """Return the ISO date that the chat template of `model` renders, or None if it uses no date."""
    return TEMPLATE_DATE.date().isoformat() if "strftime_now" in str(model.tokenizer.chat_template) else None
