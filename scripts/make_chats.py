"""Writes a data set of made-up chats in OpenAI's `messages` form, for tests, benchmarks and a first fine-tuning job.

    python scripts/make_chats.py chats.parquet --count 2000

A chat has one to six exchanges, and a quarter of the chats begin with a system message. Their lengths have a long tail,
from about 50 to about 800 tokens, and about half of the tokens are the assistant's. Every answer begins with OPENING
and ends with SIGN_OFF, which a model learns in a few dozen steps.
"""

import argparse
import json
import math
import random
from pathlib import Path

OPENING = "Ahoy, friend!"
SIGN_OFF = "Fair winds."

Message = dict[str, str]
Chat = dict[str, list[Message]]

SYSTEM_MESSAGES = (
    "You are a helpful assistant.",
    "You give practical advice in plain words.",
    "You work at the help desk of a small town, and you answer every question with patience.",
)
WORDS = {
    "thing": "garden kitchen boat bicycle roof library market bridge workshop orchard clock piano fence engine tent "
    "camera window museum harbor bakery",
    "part": "door floor paint frame handle light corner surface cover wheel shelf edge",
    "quality": "old new small large quiet busy narrow bright damp heavy simple wooden",
    "act": "clean repair paint measure check move cover inspect replace open dry polish",
    "tool": "brush ladder cloth hammer rope bucket lamp map notebook ruler",
    "time": "spring summer autumn winter morning evening",
    "person": "sister brother neighbor teacher friend uncle cousin colleague",
    "number": "two three four five six seven eight ten",
}
CONTEXTS = (
    "My {person} has a {quality} {thing}.",
    "Last {time} we tried to {act} the {part} with a {tool}.",
    "The {part} of our {thing} looks rather {quality}.",
    "I have only {number} days, and I do not own a {tool}.",
    "We plan to {act} the {thing} in the {time}.",
)
QUESTIONS = (
    "How should I {act} the {thing}?",
    "What is the best way to {act} a {quality} {part}?",
    "Do I need a {tool} for the {thing}?",
    "Can you tell me when to {act} the {part}?",
)
ADVICE = (
    "First {act} the {part} of the {thing}.",
    "A {quality} {tool} makes the work much easier.",
    "Ask your {person} to help you {act} it in the {time}.",
    "Wait for {number} hours, and then {act} the {part}.",
    "If the {thing} is {quality}, take a {tool} with you.",
    "Most people {act} the {part} before the {time}.",
)

# The lengths of chats are log-normal. They are counted in words, before a template adds its own tokens.
MEDIAN_WORDS, SPREAD, FEWEST_WORDS, MOST_WORDS = 130, 0.75, 12, 540
ASSISTANT_SHARE = 0.62


def sentences(rng: random.Random, patterns: tuple[str, ...], words: float) -> list[str]:
    """Returns as few sentences as hold at least `words` words."""
    result = []
    while words > 0:
        result.append(rng.choice(patterns).format_map({kind: rng.choice(row.split()) for kind, row in WORDS.items()}))
        words -= len(result[-1].split())
    return result


def make_chat(rng: random.Random) -> Chat:
    words = min(max(rng.lognormvariate(math.log(MEDIAN_WORDS), SPREAD), FEWEST_WORDS), MOST_WORDS)
    exchanges = rng.randint(1, min(6, 1 + int(words) // 70))
    messages = [{"role": "system", "content": rng.choice(SYSTEM_MESSAGES)}] if rng.random() < 0.25 else []
    for _ in range(exchanges):
        asked = sentences(rng, CONTEXTS, (1 - ASSISTANT_SHARE) * words / exchanges - 12) + sentences(rng, QUESTIONS, 1)
        answered = sentences(rng, ADVICE, max(ASSISTANT_SHARE * words / exchanges - 8, 1))
        messages.append({"role": "user", "content": " ".join(asked)})
        messages.append({"role": "assistant", "content": " ".join([OPENING, *answered, SIGN_OFF])})
    return {"messages": messages}


def make_chats(count: int, seed: int = 0) -> list[Chat]:
    rng = random.Random(seed)
    return [make_chat(rng) for _ in range(count)]


def write_chats(path: Path, chats: list[Chat]) -> None:
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    elif path.suffix == ".parquet":
        import pyarrow.parquet  # Only Parquet needs it.

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), path)
    else:
        raise ValueError(f"{path} must end in .parquet or .jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the file to write: .parquet or .jsonl")
    parser.add_argument("--count", type=int, default=1000, help="the number of chats (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the seed that decides the chats (default: %(default)s)")
    args = parser.parse_args()
    if args.count < 1:
        parser.error(f"--count must be at least 1, but is {args.count}")
    try:
        write_chats(args.path, make_chats(args.count, args.seed))
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
