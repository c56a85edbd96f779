"""Schemas of zod's and pydantic's common types, and each library's own verdict on an answer."""

import json
import shutil
import subprocess
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import StrEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field


class Colour(StrEnum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float


class Category(BaseModel):
    name: str
    children: list["Category"] = []


PYDANTIC_TYPES = {
    "str": str,
    "pattern": Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$", max_length=16)],
    "bool": bool,
    "int": int,
    "positive_int": pydantic.PositiveInt,
    "float": float,
    "fraction": Annotated[float, Field(gt=0, lt=1)],
    "decimal": Decimal,
    "price": Annotated[Decimal, Field(max_digits=6, decimal_places=2)],
    "date": date,
    "time": time,
    "datetime": datetime,
    "timedelta": timedelta,
    "uuid": UUID,
    "uuid4": pydantic.UUID4,
    "url": pydantic.HttpUrl,
    "ipv4": IPv4Address,
    "any_ip": pydantic.IPvAnyAddress,
    "path": Path,
    "optional": Colour | None,
    "union": int | str,
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "list": list[int],
    "set": set[Colour],
    "tuple": tuple[str, float],
    "dict": dict[str, int],
    "enum_dict": dict[Colour, int],
    "pattern_dict": dict[Annotated[str, Field(pattern="^[A-Z]{3}$")], float],
    "any_dict": dict[str, Any],
    "recursive": Category,
}


class Pydantic:
    name = "pydantic"

    def __init__(self):
        self._models = {
            name: pydantic.create_model("Example", value=(kind, ...))
            for name, kind in PYDANTIC_TYPES.items()
        }

    def schemas(self):
        return {name: model.model_json_schema() for name, model in self._models.items()}

    def accepted(self, answers):
        return [name for name, answer in answers.items() if self._accepts(name, answer)]

    def _accepts(self, name, answer):
        try:
            self._models[name].model_validate_json(json.dumps(answer))
        except pydantic.ValidationError:
            return False
        return True


class Zod:
    name = "zod"

    def __init__(self, scratch):
        self._folder = shutil.copytree(Path(__file__).with_name("zod"), scratch / "zod")
        install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        subprocess.run(install, cwd=self._folder, check=True)

    def schemas(self):
        return self._run()

    def accepted(self, answers):
        (self._folder / "answers.json").write_text(json.dumps(answers))
        return self._run("answers.json")

    def _run(self, *arguments):
        command = ["node", "types.js", *arguments]
        return json.loads(subprocess.check_output(command, cwd=self._folder))
