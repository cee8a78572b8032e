"""What ranks tell rank 0, and what it answers: JSON with a "value" or an "error"."""

from collections.abc import Callable
from typing import Any

from ._errors import Error, RankTimeoutError, from_status

_RANKS_IN_A_MESSAGE = 16

Message = dict[str, Any]
Decide = Callable[[list[Any]], Any]


def listed(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:_RANKS_IN_A_MESSAGE]))
    return f"rank{'s' * (len(ranks) > 1)} {shown}{', ...' * (len(ranks) > _RANKS_IN_A_MESSAGE)}"


def as_message(error: Exception) -> Message:
    if isinstance(error, Error):
        return {"error": [error.status, str(error)]}
    return {"error": [Error.status, f"{type(error).__name__}: {error}"]}


def absent(ranks: list[int], timeout: float) -> Message:
    text = f"{listed(ranks)} did not answer within {timeout:g} s; every rank must make the call"
    return as_message(RankTimeoutError(text))


def judge(heard: list[Message | None], decide: Decide, timeout: float) -> Message:
    """Rank 0's verdict on what each rank said, or None for one that said nothing."""
    messages = [message or {} for message in heard]
    first = next((message["error"] for message in messages if "error" in message), None)
    if first:
        failed = [rank for rank, message in enumerate(messages) if message.get("error") == first]
        where = f"{listed(failed)}: " if len(failed) < len(heard) else ""
        return {"error": [first[0], where + first[1]]}
    if None in heard:
        return absent([rank for rank, said in enumerate(heard) if said is None], timeout)
    try:
        return {"value": decide([message["value"] for message in messages])}
    except Exception as error:
        return as_message(error)


def accept(verdict: Message) -> Any:
    if "error" in verdict:
        raise from_status(*verdict["error"])
    return verdict["value"]
