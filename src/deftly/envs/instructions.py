"""Language instructions for Meta-World. Each MT10 task has several paraphrases, so that a policy generalizes."""

MT10_INSTRUCTIONS = {
    "reach-v3": (
        "move the gripper to the goal",
        "reach the target position",
        "bring your hand to the marker, and leave the puck alone",
        "go to the goal with an empty hand",
        "touch the target with the fingertips",
        "extend the arm until it gets to the marked point",
    ),
    "push-v3": (
        "push the puck to the goal",
        "slide the object along the table to the target",
        "shove the red cylinder onto the marker",
        "move the puck over the table without lifting it",
        "nudge the block across to the marked spot",
        "drag the object on the surface until it is at the goal",
    ),
    "pick-place-v3": (
        "pick up the puck and bring it to the goal",
        "grab the object and lift it to the target",
        "carry the red cylinder up to the marker",
        "take the puck and hold it at the point in the air",
        "grasp the block, raise it, and place it at the goal",
        "lift the object off the table and move it to the marked spot",
    ),
    "door-open-v3": (
        "open the door",
        "pull the door open by its handle",
        "swing the door of the safe wide",
        "get the cabinet door open",
        "hook the handle and turn the door on its hinge",
        "make the door stand open",
    ),
    "drawer-open-v3": (
        "open the drawer",
        "pull the drawer out",
        "slide the drawer open by its handle",
        "draw the drawer towards the robot",
        "get the drawer open",
        "hook the handle and bring the drawer out of its box",
    ),
    "drawer-close-v3": (
        "close the drawer",
        "push the drawer in",
        "slide the drawer shut",
        "press the drawer back into its box",
        "get the drawer closed",
        "shut the drawer all the way",
    ),
    "button-press-topdown-v3": (
        "press the button from above",
        "push the button down",
        "hit the red button on top of the box",
        "come down on the button",
        "activate the switch by pressing it",
        "tap the button until it is all the way down",
    ),
    "peg-insert-side-v3": (
        "insert the peg into the hole from the side",
        "put the green stick in the hole",
        "pick up the peg and slide it into the box",
        "fit the rod into the opening",
        "plug the peg in sideways",
        "take the bar and guide it into the slot",
    ),
    "window-open-v3": (
        "open the window",
        "slide the window open",
        "push the window's handle aside to open it",
        "get the window open",
        "move the pane across to let the air in",
        "make the window stand open",
    ),
    "window-close-v3": (
        "close the window",
        "slide the window shut",
        "push the window's handle back to close it",
        "get the window closed",
        "move the pane across to keep the air out",
        "shut the window all the way",
    ),
}


def get_instructions(name: str) -> tuple[str, ...]:
    """Return the instructions of the task `name`. Outside MT10, the only one is derived from `name`."""
    return MT10_INSTRUCTIONS.get(name, (name.removesuffix("-v3").replace("-", " "),))
