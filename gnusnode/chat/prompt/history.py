"""What a conversation has done about the user's latest request."""

from collections.abc import Iterable, Sequence

from gnusnode.model.messages import Message, ToolCall


def last_question(messages: Sequence[Message]) -> tuple[str, tuple[ToolCall, ...]]:
    """The user's latest words, and the calls that have been made since."""
    index = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    calls = tuple(call for message in messages[index + 1 :] for call in message.tool_calls)
    return messages[index].content if index >= 0 else "", calls


def repeats(call: ToolCall, earlier: Iterable[ToolCall]) -> bool:
    """Whether the call is one of these, however its arguments are ordered or spaced."""
    arguments = call.parsed_arguments()
    return any(each.name == call.name and each.parsed_arguments() == arguments for each in earlier)
