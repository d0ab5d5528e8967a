"""The check's results. Each is printed and saved as it comes, so a killed check loses none."""

import json
import threading
import time

from workbench._files import write_atomically
from workbench._table import table

FORMAT = 1
_MOST_OUTPUT = 6000  # characters of a step's in the report; the log has all
_MOST_LISTED = 25  # so that the summary fits the end of a terminal's output


class Report:
    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._log = path, path.with_name(f"{path.name.removesuffix('.json')}.log")
        self._lock, self._began = threading.RLock(), time.monotonic()
        self._log.write_text("")
        self.steps = {}
        self._content = {"format": FORMAT, "passed": False, "complete": False, "environment": {}}
        self._content |= {"steps": self.steps, "speed": {}, "targets": [], "unmeasured": []}
        self._save()

    def say(self, text, shown=True):
        line = f"[{time.monotonic() - self._began:3.0f} s] {text}"
        with self._lock, self._log.open("a") as log:
            print(line, file=log)
            if shown:
                print(line, flush=True)

    def set(self, key, value):
        with self._lock:
            self._content[key] = value
            self._save()

    def expect(self, name, part):
        """Until it ends, a step stands in the report as not passed."""
        with self._lock:
            self.steps[name] = {"status": "not run", "part": part, "tests": 0, "failures": {}}
            self._save()

    def step(self, name, status, reason="", output="", **details):
        with self._lock:
            self.steps[name] |= {"status": status, "reason": reason, **details}
            self.steps[name]["output"] = output[-_MOST_OUTPUT:]
            self._save()
            self.say(f"{status:8} {name}" + f": {reason}" * bool(reason))
            if status not in ("passed", "running") and output and not self.steps[name]["failures"]:
                self.say(f"its output ends:\n{output[-_MOST_OUTPUT // 2 :]}")

    def test(self, name, test, status, text):
        with self._lock:
            step = self.steps[name]
            step["tests"] += 1
            step.setdefault("outcomes", {})[test] = status
            if status != "passed":
                step["failures"][test] = text or status
            self._save()
            self.say(f"{status:8} {test}" + f"\n{text}" * bool(text))

    def figure(self, backend, row):
        with self._lock:
            self._content["speed"].setdefault(backend, []).append(row)
            # cuSPARSELt is timed for comparison. The targets are for our own kernels.
            if (least := row.get("h100_target")) and backend != "cusparselt":
                target = {key: row[key] for key in ("work", "shape", "speedup")}
                self._content["targets"].append(
                    target | {"h100_target": least, "met": row["speedup"] >= least}
                )
            self._save()
            self.say("  ".join(_cells(backend, row)))

    def unmeasured(self, row):
        with self._lock:
            self.set("unmeasured", [*self._content["unmeasured"], row])
            self.say("not measured: {work}, because {reason}".format(**row))

    def close(self):
        """Prints the summary, and returns whether all passed. A missed target is no failure."""
        with self._lock:
            bad = {name: own for name, own in self.steps.items() if own["status"] != "passed"}
            self._content |= {"passed": bool(self.steps) and not bad, "complete": True}
            self._save()
            self.say("\n".join(["summary", *self._figures(), *self._verdict(bad), str(self.path)]))
            return self._content["passed"]

    def _figures(self):
        speeds = self._content["speed"].items()
        if rows := [_cells(backend, row) for backend, own in speeds for row in own]:
            yield table(rows)
        for row in self._content["unmeasured"]:
            yield "not measured: {work}, because {reason}".format(**row)

    def _verdict(self, bad):
        causes_first = sorted(bad.items(), key=lambda own: own[1]["status"] == "not run")
        for name, step in causes_first[:_MOST_LISTED]:
            yield f"{step['status']:8} {name}: {step.get('reason', '')}"[:200]
        tests = [own for step in self.steps.values() for own in step.get("outcomes", {}).values()]
        counts = f"{len(self.steps) - len(bad)} of {len(self.steps)} steps passed"
        yield f"{'NOT PASSED' if bad else 'PASSED'}: {counts}, and {tests.count('passed')} tests."
        if parts := dict.fromkeys(own["part"] for own in bad.values() if own["part"]):
            yield f"To run only what did not pass: --only {' '.join(parts)}"

    def _save(self):
        write_atomically(self.path, json.dumps(self._content, indent=1).encode())


def _cells(backend, row):
    least = row.get("h100_target") if backend != "cusparselt" else None
    verdict = least and f"H100 target {least}x, {'met' if row['speedup'] >= least else 'MISSED'}"
    return [backend, row["work"], row["shape"], f"{row['speedup']:.2f}x", verdict or ""]
