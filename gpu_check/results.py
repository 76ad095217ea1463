"""What the check has found, and the folder that it is left in."""

import json
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

SCREEN_LINES = 24
SCREEN_COLUMNS = 110

Outcome = Literal["passed", "failed", "skipped"]


@dataclass
class Check:
    name: str
    outcome: Outcome
    seconds: float = 0
    detail: str = ""  # why it failed or was skipped


@dataclass
class Stage:
    subject: str  # what the stage runs on this machine
    checks: list[Check] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    seconds: float = 0
    finished: bool = False

    def count(self, outcome: Outcome) -> int:
        return sum(check.outcome == outcome for check in self.checks)

    def verdict(self) -> str:
        if not self.finished:
            return "cut short"
        if self.checks and self.count("skipped") == len(self.checks):
            return "skipped"
        return f"{'FAILED' if self.count('failed') else 'passed'} {self.count('passed')}/{len(self.checks)}"


class Results:
    """The folder holds summary.txt, results.json, and a log for each stage.

    Both files are written after every check, so that a check that is killed leaves what it has. The stages that an
    earlier call has left in the folder stay until a build shows them to be from other programs or another machine.
    """

    def __init__(self, folder: Path, names: list[str], machine: list[str]) -> None:
        self.folder, self.names, self._present_machine = folder, names, machine
        earlier = self._read_earlier()
        self.machine: list[str] = earlier.get("machine", machine)
        self.programs: str = earlier.get("programs", "")
        self.stages = {
            name: Stage(**stage | {"checks": [Check(**check) for check in stage["checks"]]})
            for name, stage in earlier.get("stages", {}).items()
        }
        self._earlier_build = self.stages.get("build")

    def _read_earlier(self) -> dict[str, Any]:
        self.folder.mkdir(parents=True, exist_ok=True)
        ours = [self.folder / "results.json", self.folder / "summary.txt", *map(self.log, self.names)]
        if not (present := [file for file in ours if file.exists()]):
            return {}
        try:
            earlier: dict[str, Any] = json.loads(ours[0].read_text())
            if earlier.keys() == {"machine", "programs", "stages"}:
                return earlier
        except (OSError, ValueError, AttributeError):
            pass
        raise FileExistsError(f"'{present[0]}' is not from gpu-check, which would replace it; name another folder")

    def log(self, stage: str) -> Path:
        return self.folder / f"{stage}.log"

    def note_programs(self, programs: str) -> None:
        """`programs` is a checksum of what has now been built."""
        if (self.machine, self.programs) != (self._present_machine, programs):
            self.machine, self.programs, self.stages = self._present_machine, programs, {"build": self.stages["build"]}
            for name in set(self.names) - {"build"}:
                self.log(name).unlink(missing_ok=True)
        elif self._earlier_build and self._earlier_build.count("passed"):
            self.stages["build"] = self._earlier_build  # It has the time that this build was spared.
        self.write()

    def write(self) -> None:
        stages = {name: asdict(stage) for name, stage in self.stages.items()}
        everything = {"machine": self.machine, "programs": self.programs, "stages": stages}
        (self.folder / "results.json").write_text(json.dumps(everything, indent=1) + "\n")
        (self.folder / "summary.txt").write_text(self.summary())

    def summary(self) -> str:
        lines = [*self.machine, ""]
        for name in self.names:
            stage = self.stages.get(name)
            lines.append(
                f"{name:10} {stage.verdict():13} {stage.seconds:4.0f} s  {stage.subject}"
                if stage
                else f"{name:10} not run"
            )
        figures = [line for stage in self.stages.values() for line in stage.figures]
        lines += ["", *figures] * bool(figures)
        failures = [
            f"{name}.log: {check.name}: {check.detail}"
            for name, stage in self.stages.items()
            for check in stage.checks
            if check.outcome == "failed"
        ]
        room = SCREEN_LINES - len(lines) - 1
        if len(failures) > room:
            failures[room - 1 :] = [f"and {len(failures) - room + 1} more failures, in results.json"]
        lines += ["", *failures] * bool(failures)
        cut = (textwrap.shorten(line, SCREEN_COLUMNS) if len(line) > SCREEN_COLUMNS else line for line in lines)
        return "\n".join(cut) + "\n"
