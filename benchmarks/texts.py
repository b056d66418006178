"""What the speculation benchmarks ask of a model."""

import json
from itertools import cycle
from pathlib import Path

PASSAGES = [
    "The lock keeper's cottage stands where the canal leaves the river. It was built in 1812 from stone that came up "
    "by barge, and it has flooded nine times since. Each flood is marked on the kitchen wall with a date and a line "
    "of black paint. The highest line is level with the top of the door. The present keeper stores her flour in the "
    "attic, and says that the damp is good for the ferns.",
    "To prune an apple tree, wait for a dry day in late winter. First take out any wood that is dead or diseased. "
    "Then remove branches that cross, so that light and air can reach the middle of the tree. Cut just above a bud "
    "that faces outwards, and never take more than a quarter of the crown in one year. A tree that is cut too hard "
    "answers with a thicket of shoots and very little fruit.",
    "The night train leaves the capital at ten and reaches the coast soon after dawn. It has four sleeping cars, a "
    "dining car and a van for bicycles. Tickets go on sale ninety days ahead, and in summer the lower berths are gone "
    "within a week. Passengers who board at the border must show their passports to the attendant, who keeps them "
    "until breakfast is served.",
    "Our backup job copies the database to a second disk every hour. Once a day it also sends a compressed copy to "
    "another building. Last month the second disk filled up, and nobody noticed for three days because the warning "
    "went to an old address. The job now checks for free space before it starts, and it calls the engineer on duty "
    "if two runs in a row have failed.",
]
QUESTIONS = [
    "A baker makes 14 trays of rolls with 12 rolls on each tray. She sells 95 rolls in the morning and 48 in the "
    "afternoon. How many rolls are left?",
    "Omar earns $18 an hour and works 7 hours a day for 5 days. He spends a third of his pay on rent and $85 on food. "
    "How much money does he have left?",
    "A barge travels 6 miles an hour on open water and spends 15 minutes in each lock. How many hours does it need "
    "for a trip of 27 miles with 10 locks?",
    "Mira has twice as many stamps as Jon, and Jon has 15 more than Lee. If Lee has 22 stamps, how many stamps do the "
    "three of them have together?",
]
CHAT = [
    "Why is the sky blue?",
    "What should I cook tonight if I have eggs, rice and some spinach?",
    "I have a job interview tomorrow and I am nervous. Any advice?",
    "Write a short story about a dog that gets lost in a city.",
    "What is the difference between a virus and a bacterium?",
    "What is worth seeing on a weekend in Rome?",
    "Write an email to my landlord to say that the heating is broken.",
    "How does compound interest work?",
]
_TASKS = [
    "Repeat this passage word for word.",
    "Correct any spelling mistakes in this passage, and write out the whole passage.",
    "Quote the first four sentences of this passage exactly.",
    "Edit this passage so that it is in the past tense. Change nothing else.",
]


def about(passages: list[str]) -> list[str]:
    """Prompts that quote the passages and edit them, by turns."""
    return [f"{task}\n\n{passage}" for task, passage in zip(cycle(_TASKS), passages, strict=False)]


def read_texts(path: Path, field: str) -> list[str]:
    """From JSON lines."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    texts = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            text = json.loads(line)[field]
        except (ValueError, KeyError, TypeError):
            text = None
        if not isinstance(text, str):
            raise SystemExit(f'{path}, line {number}: each line must be a JSON object with a string "{field}".')
        texts.append(text)
    if not texts:
        raise SystemExit(f'{path} is empty. Give it one JSON object with a "{field}" on each line.')
    return texts
