"""The parts of a program as XLA prints it."""

import re

# Its groups are the name and the body.
COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) .*\{\n((?:.+\n)+?)\}", re.MULTILINE)
