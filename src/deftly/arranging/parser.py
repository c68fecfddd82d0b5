"""Parses an instruction: matches object names by their words, and classifies the remainder with a sentence model."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from deftly.arranging.instruction_templates import (
    ALL_OBJECTS_WORDS,
    INSTRUCTION_CLASSES,
    OBJECT_NOUNS,
    generate_instructions,
)
from deftly.arranging.model import TEXT_FEATURE_DIM
from deftly.arranging.structures import DEFAULT_MAX_OBJECT_COUNT, MAX_OBJECT_COUNTS, MIN_OBJECT_COUNTS, RELATIONS, ROLES
from deftly.errors import require
from deftly.hub import SENTENCE_MODEL, PretrainedModel
from deftly.models.encoders.pretrained import SentenceEmbedder

MIN_CONFIDENCE = 0.6
MAX_WORD_COUNT = 60
STEM_LENGTH = 4
"""Words are truncated to this many letters, so that `circular` matches `circle` and `leftward` matches `left`."""
_USAGE_HINT = (
    "An instruction can request a row, a column, a circle or a place setting, "
    "or put one object left of, right of, in front of, behind or next to another."
)
_QUALIFIERS = {
    "not",
    "dont",
    "never",
    "no",
    "except",
    "but",
    "without",
    "then",
    "unless",
    "avoid",
    "between",
    "nowhere",
}
_DETERMINERS = {"the", "a", "an", "all", "my", "every", "each", "both", "that", "this"}
_NOUN_PHRASE_STARTS = {"the", "a", "an", "my", "everything"}
_HYPERNYMS = dict.fromkeys(["fork", "knife", "spoon", "teaspoon"], "cutlery silverware flatware utensil")
_ROLE_SYNONYMS = {
    "dish": "plate",
    "bowl": "plate",
    "glass": "cup",
    "mug": "cup",
    "serviette": "napkin",
    "teaspoon": "spoon",
}


@dataclass(frozen=True)
class ArrangementGoal:
    structure: str
    object_indices: list[int]
    """Indices into the scene's objects. The anchor of a relation, or the plate of a place setting, is first."""
    roles: np.ndarray
    """For each of these objects, its index in `ROLES`, or -1."""


def _tokenize_text(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"['’]s\b|['’]", "", text.casefold()))


def _inflect_noun(word: str) -> set[str]:
    """Return `word` and its possible plurals."""
    return {word, f"{word}s", f"{word}es", re.sub("fe?$", "ves", word), re.sub("y$", "ies", word)}


def _build_name_vocabulary(name: str) -> set[str]:
    """Return the words that can refer to the object `name`."""
    nouns = [noun for word in _tokenize_text(name) for noun in (word, *_HYPERNYMS.get(word, "").split())]
    return {form for noun in nouns for form in _inflect_noun(noun)}


def _find_verbs(words: list[str]) -> set[str]:
    """Return the words that precede a noun phrase and follow no determiner, such as `draw` in `draw a circle`."""
    trigrams = zip(["", *words], words, words[1:], strict=False)
    return {word for before, word, after in trigrams if after in _NOUN_PHRASE_STARTS and before not in _DETERMINERS}


@cache
def _load_embedder() -> SentenceEmbedder:
    return SentenceEmbedder(PretrainedModel.from_name(SENTENCE_MODEL))


def _embed_texts(texts: Sequence[str]) -> Tensor:
    return torch.as_tensor(np.stack([_load_embedder()(text) for text in texts]))


_embed_vocabulary = cache(_embed_texts)


def compute_text_features(texts: Sequence[str]) -> Tensor:
    """Return ``(N, TEXT_FEATURE_DIM)``: the sentence embedding, and a hashed bag of stem unigrams and bigrams.

    The bag of words is necessary because the embedding barely distinguishes left from right.
    """
    embeddings = _embed_texts([text.replace("X", "the object").replace("Y", "the other") for text in texts])
    bags = torch.zeros(len(texts), TEXT_FEATURE_DIM - embeddings.shape[1])
    for bag, words in zip(bags, map(str.split, texts), strict=True):
        stems = [word[:STEM_LENGTH] for word in words]
        for ngram in (*stems, *map(" ".join, pairwise(stems))):
            bag[zlib.crc32(ngram.encode()) % len(bag)] = 0.15
    return torch.cat([embeddings, bags], 1)


def _extract_mentions(words: list[str], names: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Replace the first mention of objects with X, and later ones with Y.

    Returns:
        The resulting template, and for each mention the indices into `names` that it refers to.
    """
    vocabularies = list(map(_build_name_vocabulary, names))
    template: list[str] = []
    mentions: list[list[int]] = []
    start = 0
    while start < len(words):
        end = start
        matches = list(range(len(names)))
        while end < len(words) and (remaining := [index for index in matches if words[end] in vocabularies[index]]):
            end += 1
            matches = remaining
        span = words[start:end]
        # A number or a determiner alone is not a mention, although `cup 1` and `cup a` are.
        if all(word.isdecimal() or word in _DETERMINERS for word in span) and words[start] not in ALL_OBJECTS_WORDS:
            if words[start] not in _DETERMINERS - {"a", "each"}:
                template.append(words[start])
        else:
            exact_matches = [index for index in matches if _tokenize_text(names[index]) == span]
            continues_list = mentions and (template[-1] in "XY" or (template[-1] == "and" and template[-2] in "XY"))
            if continues_list:
                mentions[-1] += exact_matches or matches
                template = template[:-1] if template[-1] == "and" else template
            else:
                template.append("Y" if mentions else "X")
                mentions.append(exact_matches or matches)
            start = max(end - 1, start)
        start += 1
    return template, [list(dict.fromkeys(mention)) for mention in mentions]


def _find_object_nouns(words: Sequence[str]) -> list[str]:
    """Return the words that occur in no template, and are more similar to `OBJECT_NOUNS` than to any template word."""
    template_words = sorted({word for text, _ in generate_instructions() for word in text.lower().split()})
    if not (unknown_words := [word for word in words if word.lower() not in template_words]):
        return []
    object_similarity, template_similarity = (
        (_embed_texts(unknown_words) @ _embed_vocabulary(tuple(vocabulary)).T).amax(1)
        for vocabulary in (OBJECT_NOUNS.split(), template_words)
    )
    is_object = object_similarity > template_similarity
    return [word for index, word in enumerate(unknown_words) if is_object[index]]


def _infer_role(name: str) -> int:
    """Return the index in `ROLES` of the last word of `name` that has one, or -1."""
    words = [_ROLE_SYNONYMS.get(word, word) for word in _tokenize_text(name)]
    return next((ROLES.index(word) for word in words[::-1] if word in ROLES), -1)


def parse_instruction(prompt: str, names: Sequence[str], classifier_weights: Tensor) -> ArrangementGoal:
    """Determine the structure that an instruction requests, and the objects that form it.

    Args:
        prompt: The instruction, in English.
        names: The names of the scene's objects.
        classifier_weights: ``(TEXT_FEATURE_DIM, len(INSTRUCTION_CLASSES))``.

    Returns:
        The goal, whose indices refer to `names`.

    Raises:
        InputError: The instruction is unsupported or ambiguous, or names an unknown object.
    """
    words = _tokenize_text(prompt)
    require(0 < len(words) <= MAX_WORD_COUNT, f"The instruction must have 1 to {MAX_WORD_COUNT} words. {_USAGE_HINT}")
    template, mentions = _extract_mentions(words, names)
    qualifiers = _QUALIFIERS & set(template)
    require(
        not qualifiers,
        f"Unsupported qualifier {min(qualifiers, default='')!r}. Request a single arrangement. {_USAGE_HINT}",
    )
    verbs = _find_verbs(words)
    unknown_objects = _find_object_nouns([word for word in template if word not in verbs])
    objects_hint = f"The objects are: {', '.join(names)}."
    require(not unknown_objects, f"No object is named {''.join(unknown_objects[:1])!r}. {objects_hint}")
    confidence, class_index = (compute_text_features([" ".join(template)]) @ classifier_weights)[0].softmax(0).max(0)
    structure = INSTRUCTION_CLASSES[class_index]
    require(structure != "other" and confidence >= MIN_CONFIDENCE, f"Unsupported instruction {prompt!r}. {_USAGE_HINT}")
    if structure in RELATIONS:
        require(len(mentions) == 2, f"Name the object to move, and then the reference object. {objects_hint}")
        for mention in mentions:
            require(len(mention) == 1, f"Name one object, not {' and '.join(names[index] for index in mention)}.")
        require(mentions[0] != mentions[1], "An object cannot be placed relative to itself.")
        return ArrangementGoal(structure, mentions[1] + mentions[0], np.full(2, -1))
    require(len(mentions) <= 1, f"Request a single arrangement, of a single list of objects. {_USAGE_HINT}")
    object_indices = mentions[0] if mentions else list(range(len(names)))
    roles = np.full(len(object_indices), -1)
    if structure == "setting":
        tableware = sorted((role, index) for index in object_indices if (role := _infer_role(names[index])) >= 0)
        object_indices = [index for _, index in tableware]
        roles = np.array([role for role, _ in tableware], int)
        require(
            0 in roles and len(set(roles)) == len(roles) > 1,
            f"A place setting takes one plate, at least one other object, and at most one each of: "
            f"{', '.join(ROLES[1:])}. Name the objects to use.",
        )
    min_count = MIN_OBJECT_COUNTS.get(structure, 2)
    max_count = MAX_OBJECT_COUNTS.get(structure, DEFAULT_MAX_OBJECT_COUNT)
    require(
        min_count <= len(object_indices) <= max_count,
        f"A {structure} takes {min_count} to {max_count} objects, not {len(object_indices)}.",
    )
    return ArrangementGoal(structure, object_indices, roles)
