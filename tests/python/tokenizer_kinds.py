"""Small tokenizers with the steps of each model family, random ones with any steps, and awkward text for them."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

PIECES = [
    *("the", "The", " cat", "'s", "'LL", "n't", "1234567", "3.14"),
    *("²", "Ⅷ", "٣", "x_y", "->", "//", "{}", "...", "é", "e\u0301"),
    *("日本語", "한국어", "ไทย", "Привет", "👍🏽", "👨\u200d👩\u200d👧", "\ufeff", "\x01", "\x7f", "\x1c", "\xad"),
    *(" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\r", "\x0b"),
    *("\x85", "\xa0", "\u180e", "\u2003", "\u2028", "\u3000", "\u200b"),
    *("<|endoftext|>", "<|end", "<mask>", "[sep]", "word", "two words", "two words more"),
]  # fmt: skip
MORE_PIECES = [
    *(" ", " ", " on", " a mat", "\nThe", "7\x01", "▁", "▁▁"),
    *("<s>", "</s>", "<0x41>", "<unk>", "Ġ", "\0", "\ufffd", "##", "-"),
    *("ΟΔΟΣ", "İ", "ǅ", "ﬁ", "㈱", "\u1112\u1161\u11ab", "a\u0323\u0307", "\u0307\u0323"),
    *("\u212b", "Ⓐ", "、々", "かな"),
]  # fmt: skip
UNSEEN = ["ß", "鬱", "𝒳", "🦜", "ŋŋ", "\x02"]  # noqa: RUF001


def awkward_text(seed, pieces):
    return "start" + "".join(random.Random(seed).choices(PIECES, k=pieces))


def hard_text(rng, pieces, unseen=UNSEEN):
    """Also has what troubles normalizers and Metaspace, and characters that no vocabulary here has."""
    return "".join(rng.choices(PIECES + MORE_PIECES + unseen, k=pieces))


SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3_WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
DEEPSEEK_WORDS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + SPACES.replace(r"\r\n", "\r\n"),
]


def cased_words(ending, digits):
    other, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{other}{upper}*{lower}+{ending}|{other}{upper}+{lower}*{ending}"
    return words + r"|\p{N}" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES


def build(rng, normalizers=(), pre_tokenizers=(), decoder=(), added=(), lacks=(), across_words=False, **model):
    """Trains a tokenizer. As in SentencePiece, no token spans two words unless `across_words`."""
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer = norm.Sequence(list(normalizers))
    byte_level = any(isinstance(step, pre.ByteLevel) for step in pre_tokenizers)
    words = [] if byte_level or across_words else [pre.Split(Regex("▁+[^▁]*"), "isolated")]
    tokenizer.pre_tokenizer = pre.Sequence([*pre_tokenizers, *words])
    affixes = {key: model[key] for key in ("continuing_subword_prefix", "end_of_word_suffix") if key in model}
    alphabet = pre.ByteLevel.alphabet() if byte_level and not lacks else []
    fallback = [f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback") and byte not in lacks]
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=800, initial_alphabet=alphabet, special_tokens=special + fallback, show_progress=False, **affixes
    )
    tokenizer.train_from_iterator([hard_text(rng, 12, unseen=[]) for _ in range(100)], trainer)

    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    tokenizer.normalizer = norm.Sequence(list(normalizers)) if normalizers else None
    tokenizer.pre_tokenizer = pre.Sequence(list(pre_tokenizers)) if pre_tokenizers else None
    tokenizer.decoder = decoders.Sequence(list(decoder or [decoders.ByteLevel()]))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(list(added))
    return tokenizer


def byte_level(*patterns, behavior="isolated", invert=False, **options):
    splits = [pre.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    steps = [*splits, pre.ByteLevel(add_prefix_space=False, use_regex=not patterns)]
    return {"pre_tokenizers": steps, "added": [AddedToken("<|endoftext|>", special=True)]} | options


def sentencepiece(strip=1, **options):
    decoder = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", strip, 0)]
    return {"decoder": decoder, "byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"} | options


LLAMA2_SPACES = [norm.Prepend("▁"), norm.Replace(" ", "▁")]
FAMILIES = {
    "gpt2": byte_level(continuing_subword_prefix="", end_of_word_suffix=""),
    "smollm2": byte_level(pre_tokenizers=[pre.Digits(True), pre.ByteLevel(add_prefix_space=False)], lacks=[0]),
    "llama3": byte_level(LLAMA3_WORDS, ignore_merges=True),
    "qwen2": byte_level(QWEN2_WORDS, normalizers=[norm.NFC()]),
    "olmo2": byte_level(LLAMA3_WORDS, behavior="removed", invert=True),
    "olmoe": byte_level(normalizers=[norm.NFC()], added=["  ", "   ", "[sep]"]),
    "tekken": byte_level(cased_words("", ""), ignore_merges=True),
    "phi4-mini": byte_level(cased_words(CONTRACTIONS + "?", "{1,3}"), behavior="removed", invert=True),
    "deepseek": byte_level(*DEEPSEEK_WORDS),
    "llama2": sentencepiece(normalizers=LLAMA2_SPACES, added=[AddedToken("<mask>", normalized=True)]),
    "phi3": sentencepiece(normalizers=LLAMA2_SPACES, added=[AddedToken("[sep]", rstrip=True, special=True)]),
    "mistral": sentencepiece(pre_tokenizers=[pre.Metaspace(prepend_scheme="first", split=False)]),
    "gemma": sentencepiece(
        strip=0,
        normalizers=[norm.Replace(" ", "▁")],
        pre_tokenizers=[pre.Split(" ", "merged_with_previous")],
        added=[AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "<mask>")],
        lacks=[ord("\t")],
    ),
}


def family_tokenizer(family, seed=0):
    tokenizer = build(random.Random(seed), **FAMILIES[family])
    if family == "llama3" or FAMILIES[family].get("byte_fallback"):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


BEHAVIORS = ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
# Among them are those that other engines read otherwise than Oniguruma, and those that can match no text.
REGEXES = [
    *(r"[\p{L}&&[^a-m]]+", r"\p{Han}+", r"\p{N}{1,3}+", r"\w+", r"\h+", r"(?m:.{1,5})", r"^.|.$", r"[[:punct:]]"),
    *(r"\s*", r"\b", r"(?<=e)|t", r"(?i)THE|ss", r" {2,}", r"\s", LLAMA3_WORDS, *DEEPSEEK_WORDS),
]  # fmt: skip


def random_pattern(rng, regexes=REGEXES):
    return rng.choice([Regex(rng.choice(regexes)), rng.choice([" ", "▁", "e", ".", "  ", "the", "\n"])])


def random_tokenizer(rng):
    def flip(chance=0.5):
        return rng.random() < chance

    def some(most, *makers):
        return [rng.choice(makers)() for _ in range(rng.randint(0, most))]

    def metaspace(kind):
        return kind(rng.choice("▁▁_"), rng.choice(["always", "first", "never"]), flip())

    def replace(kind):
        # `tokenizers` can panic on what replaces an empty match.
        return kind(random_pattern(rng, [r" {2,}", r"\s", r"\p{N}{1,3}+", r"^."]), rng.choice(["▁", " ", "ab", ""]))

    normalizers = some(
        3,
        *(norm.NFC, norm.NFD, norm.NFKC, norm.NFKD, norm.Lowercase),
        lambda: norm.Prepend(rng.choice(["▁", " ", "ab"])),
        lambda: norm.Strip(flip(), flip()),
        lambda: norm.Replace(" ", "▁"),
        lambda: replace(norm.Replace),
    )
    pre_tokenizers = some(
        3,
        *[lambda: pre.Split(random_pattern(rng), rng.choice(BEHAVIORS), flip(0.3))] * 4,
        *[lambda: metaspace(pre.Metaspace), lambda: pre.ByteLevel(add_prefix_space=flip(), use_regex=flip())] * 3,
        lambda: pre.Digits(flip()),
        lambda: pre.Punctuation(rng.choice(BEHAVIORS)),
        lambda: rng.choice(
            [pre.Whitespace(), pre.WhitespaceSplit(), pre.BertPreTokenizer(), pre.CharDelimiterSplit("e")]
        ),
    )
    decoder = some(
        4,
        *(decoders.ByteLevel, decoders.ByteFallback, decoders.Fuse, decoders.BPEDecoder),
        lambda: metaspace(decoders.Metaspace),
        lambda: replace(decoders.Replace),
        lambda: decoders.Strip(rng.choice(" ▁t"), rng.randint(0, 2), 0),
    )
    added = [
        AddedToken(text, **{flag: flip(0.3) for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")})
        for text in rng.sample(["<mask>", "[sep]", "word", "two words", "two words more", "Привет", "<|end"], 4)
    ]
    model = {"byte_fallback": flip(), "fuse_unk": flip(), "ignore_merges": flip(0.2)}
    for key, value, chance in (
        ("unk_token", "<unk>", 0.6),
        ("continuing_subword_prefix", "##", 0.1),
        ("end_of_word_suffix", "</w>", 0.1),
    ):
        model |= {key: value} if flip(chance) else {}
    lacks = [0x9F, 0xC5] if flip(0.3) else []
    return build(rng, normalizers, pre_tokenizers, decoder, added, lacks, across_words=flip(), **model)
