"""Model-written instruction templates, separated by |. X and Y stand for objects. None is in the training data."""

DEVELOPMENT_TEMPLATES = {
    "row": "get X into a tidy line|X should be lined up|I need X laid out in a single row|"
    "line everything up across the table|would you make a straight row out of X|rearrange X so they form a line|"
    "have X stand in a row|straighten everything into one line|I'd like a row made from X|turn X into a neat line|"
    "string X out in a line|X ought to form a single row|please get everything lined up neatly|"
    "build one straight row from X",
    "circle": "get X into a ring|form a circle using X|I need X laid out as a circle|create a ring from X|"
    "rearrange everything into a circular formation|would you group X in a circle|have X sit in a ring|"
    "shape X into a circle|I'd like a circle made from everything|spread X out in a circular pattern|"
    "X ought to form a ring|gather X into a circle|please get everything into a nice circle|draw a circle with X",
    "setting": "lay out a place for supper|set a place at the table|I need the table set for a guest|"
    "create a dinner place setting|would you lay the table for supper|arrange the dishes for a meal|"
    "I'd like a place laid for lunch|ready the table for dinner|could you do a place setting for me|"
    "set the table for one person|please get a place ready for supper|the table needs setting for lunch|"
    "make up a place setting for breakfast",
    "left": "shift X to the left side of Y|X belongs left of Y|slide X over to the left of Y|"
    "I need X on the left of Y|X should end up to the left of Y|bring X leftward of Y|leave X at the left side of Y|"
    "X needs to be left of Y|carry X to the left of Y|I'd like X directly left of Y|drop X off to the left of Y|"
    "X ought to sit left of Y|have X stand immediately to the left of Y|relocate X to the left side of Y",
    "near": "shift X close by Y|X belongs beside Y|slide X over next to Y|I need X near to Y|"
    "X should end up alongside Y|bring X up close to Y|leave X close beside Y|X needs to be next to Y|"
    "carry X over near Y|I'd like X just by Y|drop X off beside Y|X ought to sit next to Y|"
    "have X stand very close to Y|relocate X somewhere near Y",
}
TEST_TEMPLATES = {
    "row": "arrange X end to end in a line|can we have X in one long row|queue X up in a straight line|"
    "X must be in a row|assemble X into a row|make sure everything is lined up|shuffle X into a single line|"
    "a straight row of X please",
    "circle": "assemble X into a ring|can we have X in one big circle|X must be in a circle|"
    "make sure everything forms a ring|trace a circle using X|shuffle X into a round formation|a circle of X please|"
    "distribute X evenly around a ring",
    "setting": "can we have the table laid for tea|assemble a place setting|make sure the table is set for dinner|"
    "a place setting for one please|time to set the table|help me lay a place for a visitor|"
    "arrange everything for a formal dinner|get a table setting together",
    "left": "park X to the left of Y|can we have X left of Y|X must be on the left of Y|"
    "make sure X is to the left of Y|nudge X to the left-hand side of Y|stick X on the left side of Y|"
    "X to the left of Y please|transfer X to the left of Y",
    "near": "park X next to Y|can we have X near Y|X must be beside Y|make sure X is close to Y|"
    "nudge X up next to Y|stick X right by Y|X next to Y please|transfer X to a spot beside Y",
}
UNSUPPORTED_TEMPLATES = [
    "rest X on top of Y",
    "write my name with everything",
    "put the giraffe beside Y",
    "make a pentagon of everything",
    "never put X left of Y",
    "arrange everything like a tree",
    "toss X out of the window",
    "sort everything by age",
    "how old are you",
    "tuck X underneath Y",
]
