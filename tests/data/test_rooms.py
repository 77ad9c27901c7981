import re
from pathlib import Path

import fms_fsdp.data

ROOMS = ["stream", "read", "rows", "chat", "prepare"]


def test_a_room_imports_only_those_before_it():
    for number, room in enumerate(ROOMS):
        text = "".join(path.read_text() for path in (Path(fms_fsdp.data.__file__).parent / room).glob("*.py"))
        used = set(re.findall(r"fms_fsdp\.data\.(\w+)", text))
        assert room in used and used.isdisjoint(ROOMS[number + 1 :]), room
