"""Cloze and multiple choice, zero-shot and few-shot."""

import abc
import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxgpt.console import counting
from jaxgpt.data.readers import Reader, Record
from jaxgpt.data.sources import locate, text_files
from jaxgpt.errors import UserError, located
from jaxgpt.evals.perplexity import exponential
from jaxgpt.evals.scoring import Request, Score, Scorer, pair_request
from jaxgpt.tokenizer import Tokenizer

SHOT_POOL = 1000  # solved examples are drawn from this many at the start of the data

# The names of a prompt, its choices and the right one: HellaSwag's, and the plain ones.
_HELLASWAG, _PLAIN = ("ctx", "endings", "label"), ("prompt", "choices", "answer")


class Question(NamedTuple):
    prompt: str
    endings: list[str]  # each with the space that joins it to the prompt
    right: int
    where: str


@dataclasses.dataclass
class Questions(abc.ABC):
    """Making one checks the options and reads the data through, so that no mistake waits for the model."""

    data: str
    tokenizer: Tokenizer
    context: int
    field: str = "text"
    encoding: str = "utf-8"
    shots: int = 0
    seed: int = 0  # of the choice of shots
    limit: int | None = None  # of examples

    def __post_init__(self) -> None:
        self._files = text_files(locate(self.data), self.data)
        self._count = min(sum(1 for _ in self._questions()), self.limit or 2**63)
        if not self._count:
            raise UserError(f"{self.data} holds no examples.")
        first = itertools.islice(self._questions(), SHOT_POOL if self.shots else 0)
        self._solved = {question.prompt: question.endings[question.right] for question in first}
        if self.shots and not 0 < self.shots < len(self._solved):
            most = len(self._solved) - 1
            raise UserError(f"shots cannot be {self.shots}. They are other examples of the data: give 0 to {most:,}.")

    @abc.abstractmethod
    def question(self, record: Record) -> Question: ...

    def marked(self, scorer: Scorer) -> Iterator[tuple[Question, list[Request], list[Score]]]:
        ahead, behind = itertools.tee(map(self._asked, itertools.islice(self._questions(), self.limit)))
        with counting("Scoring", self._count) as advance:
            scores = scorer.scores(request for _, requests in ahead for request in requests)
            for question, requests in behind:
                yield question, requests, list(itertools.islice(scores, len(requests)))
                advance(1)

    def _questions(self) -> Iterator[Question]:
        return (self.question(record) for file in self._files for record in Reader(self.encoding).records(file))

    def _asked(self, question: Question) -> tuple[Question, list[Request]]:
        others = [prompt for prompt in self._solved if prompt != question.prompt]
        shots = random.Random(f"{self.seed} {question.prompt}").sample(others, self.shots)
        text = "\n\n".join([*(prompt + self._solved[prompt] for prompt in shots), question.prompt])
        with located(question.where):
            return question, [pair_request(self.tokenizer, self.context, text, end) for end in question.endings]


class Cloze(Questions):
    """The last word of a passage. A hit needs each of its tokens to be the likeliest; perplexity is per word."""

    def question(self, record: Record) -> Question:
        prompt, space, word = record.text(self.field).rstrip().rpartition(" ")
        if not prompt:
            raise UserError(f"{record.where}: a cloze passage needs two words or more, with a space before the last.")
        return Question(prompt, [space + word], 0, record.where)

    def run(self, scorer: Scorer) -> dict[str, float]:
        hits, nats = 0, 0.0
        for _, _, (score,) in self.marked(scorer):
            hits, nats = hits + score.is_greedy, nats - score.log_probability
        return {"examples": self._count, "accuracy": hits / self._count, "perplexity": exponential(nats / self._count)}


class Choice(Questions):
    """The likeliest ending: by summed loss for `accuracy`, and by loss a token for `accuracy_norm`."""

    def question(self, record: Record) -> Question:
        fields = {name.strip().lower(): value for name, value in record.fields.items()}
        names = next((names for names in (_HELLASWAG, _PLAIN) if all(name in fields for name in names)), None)
        if names is None:
            raise UserError(
                f"{record.where} has {', '.join(record.fields) or 'no fields'}. A choice needs prompt, choices and "
                "answer, or HellaSwag's ctx, endings and label."
            )
        prompt, choices, answer = (fields[name] for name in names)
        if not isinstance(choices, list) or len(choices) < 2:
            raise UserError(f"{record.where}: {names[1]!r} must be a list of two texts or more.")
        choices = [record.checked(choice, names[1]) for choice in choices]
        right = _right_choice(answer, choices if names == _PLAIN else [])
        if right not in range(len(choices)):
            raise UserError(
                f"{record.where}: {names[2]!r} is {answer!r}. Give the right choice's number, from 0 to "
                f"{len(choices) - 1}{', or its text' * (names == _PLAIN)}."
            )
        prompt = record.checked(prompt, names[0])
        # One space joins them, unless one of the two has brought its own.
        endings = [c if prompt[-1:].isspace() or c[:1].isspace() else f" {c}" for c in choices]
        return Question(prompt, [ending or " " for ending in endings], right, record.where)

    def run(self, scorer: Scorer) -> dict[str, float]:
        hits = normed_hits = 0
        for question, requests, scores in self.marked(scorer):
            sums = [score.log_probability for score in scores]
            means = [total / request.scored for total, request in zip(sums, requests, strict=True)]
            hits += sums.index(max(sums)) == question.right
            normed_hits += means.index(max(means)) == question.right
        return {"examples": self._count, "accuracy": hits / self._count, "accuracy_norm": normed_hits / self._count}


def _right_choice(answer: Any, choices: list[str]) -> int:
    if answer in choices:
        return choices.index(answer)
    return int(answer) if str(answer).isdecimal() else -1
