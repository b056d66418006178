"""One model writes four answers to each question, two others score them, and a function picks the best.

Serve the three models, here from one worker that swaps them, and then run this:

    towline serve HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct distilbert/distilgpt2
    python examples/best_of_four.py "Why is the sky blue?" "What is a towline?"
"""

import argparse
import math
import statistics
import sys

from towline.client import Choice, Client, Flow, Step, TowlineError

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGES = ("HuggingFaceTB/SmolLM2-360M-Instruct", "distilbert/distilgpt2")
QUESTIONS = ["Why is the sky blue?", "What is the capital of France?", "How do bees make honey?"]
LEAD_IN = "Question: {question}\nAnswer:"


def best_of_four(writer: str, first_judge: str, second_judge: str, seed: int | None = None) -> Flow:
    return Flow(
        inputs=["question"],
        steps={
            "answers": Step("{question}", model=writer, chat=True, n=4, max_tokens=40, temperature=0.8, seed=seed),
            "first": judge(first_judge),
            "second": judge(second_judge),
            "scores": Step(score, each={"first": "first", "second": "second"}),
            "best": lambda answers, scores: answers[scores.index(max(scores))],
        },
    )


def judge(model: str) -> Step:
    """Writes nothing, and gives the logprob of each token of the question and its answer."""
    return Step(LEAD_IN + " {answer}", each={"answer": "answers"}, model=model, echo=True, logprobs=0, max_tokens=0)


def score(question: str, first: Choice, second: Choice) -> float:
    """The mean logprob of the answer's tokens, averaged over the judges."""
    start = len(LEAD_IN.format(question=question))
    if not first.text[start:].strip():
        return -math.inf
    return statistics.fmean(
        statistics.fmean(token.logprob for token in judged.tokens if token.offset >= start)
        for judged in (first, second)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--coordinator", metavar="URL")
    parser.add_argument("--name", help="a later run with the same name goes on where this one stopped")
    options = parser.parse_args()
    for row in Client(options.coordinator).run(best_of_four(WRITER, *JUDGES), options.questions, name=options.name):
        print(row["question"])
        if row.error:
            print(f"  {row.error.message}")
            continue
        for answer, points in zip(row["answers"], row["scores"], strict=True):
            print(f"  {'*' if answer == row['best'] else ' '} {points:6.2f} {answer!r}")
        print("  " + ", ".join(f"{step} {seconds:.2f} s" for step, seconds in row.seconds.items()), flush=True)


if __name__ == "__main__":
    try:
        main()
    except TowlineError as error:
        sys.exit(str(error))
