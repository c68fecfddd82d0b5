"""Model-written training templates of the instruction classifier. X and Y are placeholders for objects."""

from itertools import cycle, product

from deftly.arranging.structures import STRUCTURES

INSTRUCTION_CLASSES = (*STRUCTURES, "other")
_RELATION_VERBS = (
    "put",
    "place",
    "move",
    "set",
    "position",
    "please put",
    "can you place",
    "I want",
    "take",
    "get",
    "",
)
_SHAPE_VERBS = ("put", "arrange", "place", "organise", "lay out", "could you set", "I would like", "")
_MODIFIERS = ("just", "directly", "exactly", "a little")
"""Combined with every relation, so that the classifier associates none of them with a particular one."""
_CARRIER_PHRASES = (
    "drop X down {}|pop X {}|lay X down {}|keep X {}|deposit X {}|push X back {}|drag X {}|send X off {}|scoot X {}|"
    "pick X up and set it {}|X goes {}|X has to be {}|X would look better {}|it would help to have X {}|"
    "let us see X {} now|kindly locate X {} for me|thanks for putting X {}|how about X {}"
)
"""Combined with every class, so that the classifier associates no verb or phrasing with a particular one."""
_SHAPE_PHRASES = {
    "row": "in a row|in a line|into a straight line|side by side|in a horizontal line|in a row from left to right|"
    "in a line across the table|in one neat row|next to each other in a line|abreast",
    "column": "in a column|in a vertical line|one behind the other|in a line from front to back|in single file|"
    "in a line going away from me|in a row from near to far|one in front of the other|in a vertical row",
    "circle": "in a circle|in a ring|into a circular shape|around a circle|in a round pattern|"
    "in a loop|evenly on a circle",
    "other": "in a stack|in a pile|in a triangle|in a square|in a grid|in a star shape|in a heart|"
    "in a spiral|in a tower|"
    "in two rows|in a diagonal line|in a semicircle|in a zigzag|in the corner|away|upside down|by colour|by size|"
    "in a cross|in the middle of the table|on the left side of the table|on the floor|in an arc|in a pyramid|in pairs|"
    "in a row by size|in a rectangle|on the right edge|in a letter shape|somewhere|"
    "in an oval|in an ellipse|in a hexagon|in a diamond|in a wave",
}
_RELATION_PHRASES = {
    "left": "left of|to the left of|on the left side of|just left of|on the left-hand side of|at the left of|"
    "towards the left of|over on the left of|left from",
    "right": "right of|to the right of|on the right side of|just right of|on the right-hand side of|at the right of|"
    "towards the right of|over on the right of|right from",
    "front": "in front of|before|on the near side of|closer to me than|just in front of|right in front of|"
    "at the front of",
    "behind": "behind|at the back of|on the far side of|farther from me than|beyond|right behind|to the rear of",
    "near": "next to|beside|near|close to|by|alongside|right next to|adjacent to|right beside",
    "other": "on|on top of|in|into|inside|under|below|above|far from|away from|around|opposite|over|onto|instead of",
}
_COMPLETE_SENTENCES = {
    "row": "line up X|line X up|make a row of X|form a line with X|align X|make a line|make a row",
    "column": "make a column of X|form a vertical line with X|line X up from front to back|make a column",
    "circle": "make a circle with X|form a ring out of X|make a circle|X should form a circle|build a ring",
    "setting": "set the table|lay the table|make a place setting|set a place for dinner|prepare the table for a meal|"
    "arrange X as a place setting|set the table with X|set up X for lunch|lay a place for one|make a table setting|"
    "arrange X for breakfast|get the table ready to eat|please set the table for dinner|do a dinner setting with X",
    "left": "put X on Y left|X goes to Y left",
    "right": "put X on Y right|X goes to Y right",
    "other": "stack X|pick up X|throw X away|wash X|open X|pour X into Y|give me X|flip X|rotate X|"
    "sort X|clear the table|"
    "clean the table|wipe the table|hello|what time is it|make a sandwich|make me a coffee|dance|swap X and Y|push X|"
    "scatter X|hide X|cut X with Y|build a house|tidy up|sing a song|count X|where is X|turn X over|remove X|fold X|"
    "make a square|make a triangle with X|build a tower|cook dinner|move X|move X left|"
    "move X to the right|spell a word|make an oval|make a diamond of X|make a pattern|make a heap of X|"
    "write a word with X|spell a name using X|draw a picture with X|make a face with X|form a letter out of X",
}
OBJECT_NOUNS = (
    "cup bowl banana apple bottle box can block toy pen book phone hammer spoon fork knife plate ball laptop key"
)
"""An unknown word names an object if its embedding is more similar to one of these than to any template word."""
ALL_OBJECTS_WORDS = {"everything", "them", "objects", "things", "items", "these", "those", "stuff", "pieces"}


def generate_instructions() -> list[tuple[str, str]]:
    """Expand the templates into pairs of an instruction and its class name."""
    examples = [
        (text, label) for label, texts in _COMPLETE_SENTENCES.items() for text in texts.split("|") for _ in range(4)
    ]
    for phrases, verbs, template in (
        (_SHAPE_PHRASES, _SHAPE_VERBS, "{} X {}"),
        (_RELATION_PHRASES, _RELATION_VERBS, "{} X {} Y"),
    ):
        for label, texts in phrases.items():
            examples += [(template.format(*parts).strip(), label) for parts in product(verbs, texts.split("|"))]
    for label, texts in _RELATION_PHRASES.items():
        examples += [(f"put X {modifier} {text} Y", label) for modifier, text in product(_MODIFIERS, texts.split("|"))]
    carriers = cycle(_CARRIER_PHRASES.split("|"))
    for phrases, suffix in ((_SHAPE_PHRASES, ""), (_RELATION_PHRASES, " Y")):
        for label, texts in phrases.items():
            examples += [(next(carriers).format(text + suffix), label) for text in texts.split("|") for _ in range(5)]
    return examples
