"""The text of the sample's long edit."""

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
