"""Renders messages with a model's chat template, and finds the tokens that end a turn and lead to the next."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tandem.chat import harmony
from tandem.chat.adapter import ANSWER, QUESTION, RESULT, TOOL_ROLES, MessageAdapter
from tandem.chat.adapter import Tools as Tools
from tandem.chat.messages import REASONING
from tandem.chat.tokenizer import Tokenizer
from tandem.images.tokens import MARK
from tandem.sample import Message, Messages
from tandem.system.errors import InputError

REPLY = "\ufdd2"
"""A placeholder for the assistant's reply, to find in the rendered text."""
REPLYING = ANSWER | {"content": REPLY}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.tokenizer, self._options = tokenizer, options
        self.adapter = MessageAdapter(tokenizer, options)
        self._variants: dict[str, ChatTemplate] = {}
        if unknown := [name for name in options if not tokenizer.template_uses(name)]:
            raise InputError(f"data.template_options: the chat template of {tokenizer.folder} has no {unknown[0]!r}.")

    def with_options(self, options: Mapping[str, Any]) -> "ChatTemplate":
        """Returns the template with a data row's options. It ignores those that were meant for another template."""
        if not (used := {name: value for name, value in options.items() if self.tokenizer.template_uses(name)}):
            return self
        if (key := json.dumps(used)) not in self._variants:
            if len(self._variants) > 64:
                self._variants.clear()
            self._variants[key] = ChatTemplate(self.tokenizer, {**self._options, **used})
        return self._variants[key]

    def prompt(self, messages: Messages, tools: Tools) -> tuple[str, list[int]]:
        """Renders a prompt to text and tokens. If the last message is the assistant's, the model continues it."""
        text = self.escaped_prompt(messages, tools)
        return self.readable(text), self.encode(text)

    def readable(self, rendered: str) -> str:
        """Returns rendered text as people and rewards see it, with a placeholder for each image."""
        text, images = self.tokenizer.control.unescape(rendered), self.tokenizer.images
        return MARK.sub(lambda _: images.placeholder, text) if images and images.are_taken else text

    def escaped_prompt(self, messages: Messages, tools: Tools) -> str:
        if messages[-1]["role"] != "assistant":
            return self.render(messages, tools, add_generation_prompt=True)
        # The reply is appended as it is, since the template might add an empty reasoning block to it.
        opening = self.render(messages[:-1], tools, add_generation_prompt=True)
        if self.tokenizer.uses_harmony:
            reasoning, reply = messages[-1].get(REASONING) or "", messages[-1]["content"]
            return opening + (reply if harmony.is_harmony(reply) else harmony.write_reply(reasoning, reply))
        reply = with_reasoning_in_text(messages[-1])["content"]
        return opening + (re.sub(r"^\s*<think>\n?", "", reply) if opening.rstrip().endswith("<think>") else reply)

    def between_turns(self, messages: Messages, new: Messages, tools: Tools, end: int | None) -> list[int]:
        """The tokens from the assistant's turn, the last of `messages`, through `new` to its next turn.

        `end` is the token with which the model ended its turn. If it wrote none, the template's comes first.
        """
        # The earlier messages don't affect the result, and may contain anything, so they are blanked.
        earlier, reply = [each | {"content": "."} for each in messages[:-1]], REPLYING
        if self.tokenizer.uses_harmony:  # Its template would also look at their reasoning, and count their calls.
            earlier = [{"role": each["role"], "content": "."} for each in earlier]
        if new and new[0]["role"] in TOOL_ROLES and self.adapter.results_need_call:
            reply = self._placeholder_with_calls(messages[-1])
        text = self.render([*earlier, reply, *self.escaped(new)], tools, add_generation_prompt=True)
        after = text.partition(REPLY)[2]
        if self.next_role_ends_turn:
            # The model may have expected another role than the one that follows, which then still needs its token.
            tokens = self.encode_after_end(after)
            return tokens[1:] if tokens[:1] == [end] else tokens
        words = {word: token for token, word in self.template_ends.items()}
        if not (found := re.search("|".join(map(re.escape, words)) or "(?!)", after)):
            raise InputError("the model's chat template ends the assistant's turn with no token of its own.")
        return [words[found[0]]] * (end is None) + self.encode_after_end(after[found.end() :])

    def _placeholder_with_calls(self, reply: Message) -> Message:
        """The template labels a result with the name or the id of its call, so these are kept."""
        calls = self.escaped(reply.get("tool_calls", [])[: 1 if self.tokenizer.uses_harmony else None])
        for call in calls:
            call["function"] = {"name": call["function"]["name"].replace(REPLY, ""), "arguments": {"": REPLY}}
        return {"role": "assistant", "content": "", "tool_calls": calls} if calls else REPLYING

    def escaped(self, value: Any) -> Any:
        """Escapes the control tokens in all the strings of an agent's messages or tools. Tags like `<think>` stay."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        return self.tokenizer.control.escape(value, keep_tags=True) if isinstance(value, str) else value

    def render(self, messages: Messages, tools: Tools, **how: bool) -> str:
        """Renders messages to text, in which the control tokens in tool results are escaped."""
        try:
            messages, tools = self.adapter.adapt(messages, tools)
            return self.tokenizer.render(messages, tools=list(tools) or None, **how, **self._options)
        except InputError:
            raise
        except Exception as error:  # A template is the model's own code, and may raise anything.
            raise InputError(f"the model's chat template refuses this conversation: {error}") from None

    def encode(self, rendered: str) -> list[int]:
        if (images := self.tokenizer.images) and images.are_taken and MARK.search(rendered):
            return images.encode(rendered, self.tokenizer.control.encode)
        return self.tokenizer.control.encode(rendered)

    def encode_after_end(self, rendered: str) -> list[int]:
        """Encodes text that follows an end of turn. Some tokenizers would treat it differently at a text's start."""
        return self.encode(self.ends[self.end_of_turn] + rendered)[1:]

    @cached_property
    def token_after_reply(self) -> int | None:
        """The special token that the template writes after a reply."""
        return self._token_after(QUESTION, REPLYING)

    @cached_property
    def next_role_ends_turn(self) -> bool:
        """Whether the model ends its turn with the token that begins the next one, such as GLM's `<|user|>`."""
        if self.token_after_reply is not None:
            return False
        token = self._token_after(QUESTION, REPLYING, QUESTION)
        before_question = self.encode(self.render([QUESTION | {"content": REPLY}], ()).partition(REPLY)[0])
        begins_question = [token] == [each for each in before_question if each in self.tokenizer.special][-1:]
        return begins_question and token in self.tokenizer.stop_tokens

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends the assistant's turn. It is the template's, since a base model's EOS often differs."""
        token = self._token_after(QUESTION, REPLYING, QUESTION) if self.next_role_ends_turn else self.token_after_reply
        return self.tokenizer.end_token if token is None else token

    @cached_property
    def end_of_call(self) -> int:
        """The token that ends a turn with a tool call: gpt-oss's `<|call|>`, GLM's `<|observation|>` or the usual."""
        if self.tokenizer.uses_harmony and len(tokens := self.encode(harmony.CALL)) == 1:
            return tokens[0]
        token = self._token_after(QUESTION, REPLYING, RESULT) if self.next_role_ends_turn else None
        return self.end_of_turn if token is None else token

    @cached_property
    def ends(self) -> dict[int, str]:
        """The tokens at which the model stops."""
        return self._with_words({self.end_of_turn, self.end_of_call, *self.tokenizer.stop_tokens})

    @cached_property
    def template_ends(self) -> dict[int, str]:
        """The tokens that the template writes after a turn.

        OLMo 3 and gpt-oss end an earlier turn as they end the user's. That is no stop token: gpt-oss's `<|end|>` also
        ends its reasoning.
        """
        tokens = {self.end_of_turn, self.end_of_call}
        earlier = self._token_after(QUESTION, REPLYING, QUESTION)
        if earlier is not None and earlier == self._token_after(QUESTION | {"content": REPLY}):
            tokens.add(earlier)
        return self._with_words(tokens)

    def _with_words(self, tokens: set[int]) -> dict[int, str]:
        return {token: word for token in tokens if (word := self.tokenizer.word_of(token))}

    def _token_after(self, *messages: Message) -> int | None:
        """The first special token after the placeholder."""
        after = self.render(list(messages), ()).rpartition(REPLY)[2]
        return next(filter(self.tokenizer.special.__contains__, self.encode(after)), None)


def with_reasoning_in_text(message: Message) -> Message:
    if not message.get(REASONING):
        return message
    text = f"<think>\n{message[REASONING].strip()}\n</think>\n\n{message['content']}"
    if "tool_calls" in message and not message["content"]:  # The template puts a line break before a call.
        text = text.removesuffix("\n")
    return {name: value for name, value in message.items() if name != REASONING} | {"content": text}
