"""The high levels of hierarchical policies: keyposes, skills, and point tracks."""
