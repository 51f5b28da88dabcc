"""Which columns of a table hold its text: by their names where those are telling, and else by what they hold."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from awq.corpus.values import is_blank, native
from awq.errors import InputError

# By name, a row gives the first of these that it has: a whole document, then an exchange, then any text.
DEFAULT_COLUMN = "text"
LIST_COLUMNS = ("messages", "conversations", "conversation", "input_ids")
QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "problem", "context", "input")
ANSWER_COLUMNS = ("output", "completion", "response", "answer", "solution", "chosen")
TEXT_COLUMNS = ("content", "document", "article", "body", "code", "sentence", "value")
KNOWN_COLUMNS = (DEFAULT_COLUMN, *LIST_COLUMNS, *TEXT_COLUMNS, *QUESTION_COLUMNS, *ANSWER_COLUMNS)
# These add to a document, and are never one.
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
IMAGE_COLUMNS = ("images", "image")
HISTORY_COLUMN = "history"
MASK_COLUMN = "attention_mask"
ADDING_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, *IMAGE_COLUMNS, HISTORY_COLUMN, MASK_COLUMN)

CLEAR_LEAD = 4  # a column with this many times the prose of any other is the text
SAMPLED = 200  # characters of a string, and items of a list, by which its prose is estimated
MAX_NAMED_COLUMNS = 12

Fields = Mapping[str, Any]  # a row's values that aren't blank, by their plain names


def by_name(row: Fields) -> tuple[list[str], list[str]]:
    """The columns of a row's document, and for an exchange those of its question and of its answer."""
    for name in (DEFAULT_COLUMN, *LIST_COLUMNS):
        if name in row:
            return [name], []
    questions, answers, texts = (
        [name for name in names if name in row] for names in (QUESTION_COLUMNS, ANSWER_COLUMNS, TEXT_COLUMNS)
    )
    return (questions, answers[:1]) if questions and answers else (texts[:1] or questions or answers[:1], [])


def by_content(rows: Sequence[Fields], place: str) -> str | None:
    """The column that a table's first rows suggest in place of the named ones, or None if the names hold."""
    amounts: Counter[str] = Counter()
    firsts: set[str] = set()
    answers: set[str] = set()
    for row in rows:
        amounts.update({name: prose(value) for name, value in row.items() if name not in ADDING_COLUMNS})
        for found, names in zip((firsts, answers), by_name(row), strict=True):
            found.update(names)
    named = firsts | answers
    first, answer = (sum(amounts[name] for name in names) for names in (firsts, answers))
    if not named.isdisjoint(LIST_COLUMNS) or amounts[DEFAULT_COLUMN] or (first and answer):
        return None
    others = [(name, amount) for name, amount in amounts.most_common() if name not in named]
    (best, most), (second, next_most), *_ = [*others, ("", 0), ("", 0)]
    if most > first + answer:
        if most >= CLEAR_LEAD * max(first + answer, next_most):
            return best
        rivals = ", ".join(
            f"{name!r:.40}" for name in (best, *(sorted(named) if first + answer > next_most else [second]))
        )
        raise InputError(
            f"Several columns of {place} could be its text: {rivals}. Name one with --text-column (text_column)."
        )
    if DEFAULT_COLUMN in named or answers or any(_has_letters(row.get(name)) for row in rows for name in named):
        return None
    tables = [name for name, _ in others if any(is_table(row.get(name)) for row in rows)]
    is_text = not named and any(_has_letters(value) for row in rows for value in row.values())
    if amounts and not is_text and len(tables) != 1:  # such as a `value` that holds numbers
        raise no_column(place, None, amounts)
    return tables[0] if len(tables) == 1 else None


def prose(value: Any) -> int:
    """About how many letters it has in running text. Ids, labels and addresses have no spaces, and don't count."""
    value = native(value)
    if isinstance(value, str):
        start = value.strip()[:SAMPLED]
        is_running = len(start.split()) > 1 or not start.isascii()
        return sum(map(str.isalpha, start)) * len(value) // len(start) if is_running else 0
    if isinstance(value, Mapping | list) and value:
        items = list(islice(value.values() if isinstance(value, Mapping) else value, SAMPLED))
        return sum(map(prose, items)) * len(value) // len(items)
    return 0


def no_column(place: str, wanted: str | None, columns: Iterable[Any]) -> InputError:
    found = ", ".join(f"{name!r:.40}" for name in islice(columns, MAX_NAMED_COLUMNS))
    return InputError(
        f"There is no column {'of text or messages' if wanted is None else repr(wanted)} in {place}, only {found}. "
        "Name one with --text-column (text_column)."
    )


def is_table(value: Any) -> bool:
    return isinstance(value, list) and not is_blank(value) and isinstance(value[0], Mapping)


def _has_letters(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))
