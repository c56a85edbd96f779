"""A small workload for trying the benchmark. The project wrote it; most comes from templates.

Templated requests repeat each other more than real ones do, so measure your own before you decide.
"""

import random
from collections.abc import Callable

from gnusnode.bench.workload import prompt_digest
from gnusnode.constants import Json
from gnusnode.examples.example import Example

INVENTORY = '''\
"""Keeps count of the parts in a workshop's store room."""

import csv
from dataclasses import dataclass, field
from datetime import date


class OutOfStock(Exception):
    """More of a part was asked for than the shelf holds."""


@dataclass
class Part:
    code: str
    description: str
    unit_price: float
    quantity: int = 0
    reorder_level: int = 5

    @property
    def value(self):
        return round(self.unit_price * self.quantity, 2)

    def is_low(self):
        return self.quantity <= self.reorder_level


@dataclass
class Movement:
    day: date
    code: str
    change: int
    reason: str


@dataclass
class StoreRoom:
    parts: dict = field(default_factory=dict)
    history: list = field(default_factory=list)

    def register(self, part):
        if part.code in self.parts:
            raise ValueError(f"{part.code} is already registered")
        self.parts[part.code] = part

    def receive(self, code, amount, supplier):
        """Put a delivery on the shelf."""
        if amount <= 0:
            raise ValueError("a delivery cannot be empty")
        self.parts[code].quantity += amount
        self.history.append(Movement(date.today(), code, amount, f"from {supplier}"))

    def take(self, code, amount, job):
        """Hand parts to a job, or raise OutOfStock and change nothing."""
        part = self.parts[code]
        if amount > part.quantity:
            raise OutOfStock(f"{job} needs {amount} of {code}, but {part.quantity} are left")
        part.quantity -= amount
        self.history.append(Movement(date.today(), code, -amount, f"for {job}"))

    def take_kit(self, kit, job):
        """Take every part of a kit, and return the codes that were missing."""
        missing = []
        for code, amount in sorted(kit.items()):
            try:
                self.take(code, amount, job)
            except OutOfStock:
                missing.append(code)
        return missing

    def shopping_list(self):
        # Order enough to reach twice the level at which we reorder.
        low = [part for part in self.parts.values() if part.is_low()]
        return {part.code: 2 * part.reorder_level - part.quantity for part in low}

    def used_since(self, first_day):
        totals = {}
        for movement in self.history:
            if movement.day >= first_day and movement.change < 0:
                totals[movement.code] = totals.get(movement.code, 0) - movement.change
        return totals

    def total_value(self):
        return sum(part.value for part in self.parts.values())


def load(path):
    room = StoreRoom()
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            price = float(row["unit_price"])
            room.register(Part(row["code"], row["description"], price, int(row["quantity"])))
    return room
'''


_MEASURED = 6
_WARMING = 40

_MACHINES = (
    "Boiler Two", "North Conveyor", "Dock Crane", "Paint Booth", "Cold Room", "Label Printer",
    "Grain Dryer", "Roof Fan", "Pallet Wrapper", "Yard Gate", "Bottling Line", "Freight Lift",
)  # fmt: skip
_FAULTS = {
    "leak": ("is dripping oil onto the floor", "leaks water at the base"),
    "noise": ("makes a loud grinding noise", "rattles whenever it runs"),
    "overheating": ("is too hot to touch", "overheats within minutes"),
    "no power": ("will not switch on", "lost power and stays dark"),
}
_URGENCY = ("Please come at once.", "It can wait until next week.", "Someone should look today.")
_SHIFTS = ("morning", "evening", "night")
_PEOPLE = ("Amara", "Bjorn", "Chen", "Dalia", "Emeka", "Farah", "Goran", "Hana")
_REPORTS = (
    "{person} from the {shift} shift says that the {machine} {fault}. {urgency}",
    "The {machine} {fault}, as {person} noticed during the {shift} shift. {urgency}",
    "{urgency} Since the {shift} shift the {machine} {fault}. Reported by {person}.",
)

_ROOMS = ("kitchen", "garage", "office", "hallway", "bedroom", "workshop", "cellar", "attic")
_GOODS = ("oat milk", "batteries", "coffee", "light bulbs", "rice", "soap", "apples", "tape")
_COMMANDS = {
    "set_temperature": ("Set the {room} to {n} degrees.", "I want {n} degrees in the {room}."),
    "switch_light": ("Turn the {room} light {state}.", "Switch {state} the lamp in the {room}."),
    "start_timer": ("Start a {n} minute timer for the {goods}.", "Time {n} minutes for me."),
    "add_to_list": ("Put {goods} on the shopping list.", "Add {n} packs of {goods} to my list."),
}

_CHANGE = "Rename the class `OutOfStock` to `Shortage` everywhere. Write out the whole file."
_QUESTIONS = (
    "Why does bread go stale faster in a refrigerator?",
    "Explain to a new colleague why backups must be tested.",
    "Describe a harbour town on a winter morning.",
    "What should I check before buying a used bicycle?",
)


def measured() -> list[Example]:
    cases = _generate(_fault_report)[:_MEASURED] + _generate(_command)[:_MEASURED]
    return [*cases, _long_edit(), *_prose(_QUESTIONS[:2])]


def warming() -> list[Example]:
    """No edit is among these, since it would teach the node the measured file."""
    cases = _generate(_fault_report)[_MEASURED:] + _generate(_command)[_MEASURED:]
    return [*cases, *_prose(_QUESTIONS[2:])]


def _generate(make: Callable[[random.Random, int], Example]) -> list[Example]:
    chance = random.Random(24)
    cases: dict[str, Example] = {}
    while len(cases) < _MEASURED + _WARMING:
        case = make(chance, len(cases))
        cases.setdefault(prompt_digest(case), case)
    return list(cases.values())


def _fault_report(chance: random.Random, number: int) -> Example:
    machine = chance.choice(_MACHINES)
    text = chance.choice(_REPORTS).format(
        person=chance.choice(_PEOPLE),
        shift=chance.choice(_SHIFTS),
        machine=machine,
        fault=chance.choice(chance.choice(list(_FAULTS.values()))),
        urgency=chance.choice(_URGENCY),
    )
    schema = _object(
        machine={"type": "string"},
        fault={"enum": list(_FAULTS)},
        urgency={"enum": ["at once", "today", "next week"]},
        shift={"enum": list(_SHIFTS)},
        reported_by={"type": "string"},
        action={"type": "string"},
    )
    system = (
        "Turn the fault report into a JSON ticket with the machine's name, the fault, its urgency, "
        "the shift, who reported it, and the action to take."
    )
    request = _chat(system, text, 128) | {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "ticket", "schema": schema},
        }
    }
    return Example(f"extract-{number}", "extract", request, expect={"machine": machine})


def _command(chance: random.Random, number: int) -> Example:
    tool = chance.choice(list(_COMMANDS))
    text = chance.choice(_COMMANDS[tool]).format(
        room=chance.choice(_ROOMS),
        goods=chance.choice(_GOODS),
        state=chance.choice(("on", "off")),
        n=chance.randint(12, 25),
    )
    word, count = {"type": "string"}, {"type": "integer"}
    tools = [
        _tool("set_temperature", "Heat or cool a room.", room=word, degrees=count),
        _tool("switch_light", "Turn a light on or off.", room=word, state={"enum": ["on", "off"]}),
        _tool("start_timer", "Count down some minutes.", minutes=count, label=word),
        _tool("add_to_list", "Add an item to the shopping list.", item=word, quantity=count),
    ]
    request = _chat("You run a house. Call the tool that does what the user asks.", text, 64)
    request |= {"tools": tools, "tool_choice": "required"}
    return Example(f"toolcall-{number}", "toolcall", request, expect={"tool": tool})


def _long_edit() -> Example:
    system = "Make the change, and reply with the whole file in one code block and nothing else."
    request = _chat(system, f"```python\n{INVENTORY}```\n\n{_CHANGE}", 1200)
    return Example("long-edit", "long-edit", request)


def _prose(questions: tuple[str, ...]) -> list[Example]:
    system = "Answer in one paragraph."
    return [
        Example(f"prose-{_QUESTIONS.index(q)}", "prose", _chat(system, q, 96)) for q in questions
    ]


def _chat(system: str, user: str, max_tokens: int) -> Json:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages, "max_tokens": max_tokens}


def _object(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _tool(name: str, description: str, **properties: Json) -> Json:
    function = {"name": name, "description": description, "parameters": _object(**properties)}
    return {"type": "function", "function": function}
