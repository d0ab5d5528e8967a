"""Builds, checks and then times the GPU back ends. It needs torch, numpy, pytest, nvcc and the
wheels of `make gpu-wheels`, and no network. It passes only if each of its steps does.
"""

import sys

from tests.bare import parts, session


def check(runner, pool, chosen, arch):
    def start(steps, needs):
        return [pool.submit(runner.run, step, needs) for step in steps]

    launch = session.probe("a launch", "launch")
    build = session.probe("cutlass: build", "build", arch, builds=True)
    self_test = self_test_of("cutlass")
    others = [self_test_of(own, part) for own, part in parts.SELF_TESTS.items() if part in chosen]
    builds = bool(set(chosen) - set(parts.WITHOUT_A_BUILD))
    runner.expect([launch, *others, *[build, self_test] * builds])

    def load_cutlass():
        runner.run(build)
        runner.run(self_test, needs=build)

    loading = pool.submit(load_cutlass) if builds else None
    jobs = [pool.submit(session.describe_machine, runner)]
    runner.run(launch)
    jobs += start(others, launch)
    steps = steps_of_tests(runner, chosen)
    timings = [own for part in chosen for own in parts.timing_steps(part)]
    runner.expect([*steps, *(step for step, _ in timings)])

    early = [step for step in steps if step.part in parts.WITHOUT_A_BUILD]
    jobs += start(early, launch)
    if loading:
        loading.result()
    # The sanitizers come last in the list and take longest, so they start first.
    late = sorted((own for own in steps if own not in early), key=lambda s: s.part != "sanitizers")
    for job in [*jobs, *start(late, self_test)]:
        job.result()
    for step, needs_the_build in timings:  # each alone on the GPU
        runner.run(step, self_test if needs_the_build else launch)


def self_test_of(subject, part=None):
    """It compiles kernels, under a time limit of its own, and tests wait for its outcome."""
    return session.probe(f"{subject}: self-test", "self_test", subject, part=part, builds=True)


def steps_of_tests(runner, chosen):
    if not {*parts.OF_TESTS, "sanitizers"} & set(chosen):
        return []
    collection = parts.collection("collecting", "gpu", parts.gpu_test_files(), parts.ON_GPU)
    runner.run(collection)
    tests, steps = parts.collected(collection), []
    for part in filter(chosen.__contains__, parts.OF_TESTS):
        steps += parts.steps_of_tests(part, [own for own in tests if parts.part_of(own) == part])
    return steps + (parts.sanitizer_steps(tests) if "sanitizers" in chosen else [])


def main():
    parser = session.parser_for("gpu-check", __doc__, seconds=560)
    listed = "; ".join(f"{name}: {meaning}" for name, meaning in parts.PARTS.items())
    parser.add_argument("--only", nargs="+", choices=parts.PARTS, metavar="PART", help=listed)
    options = parser.parse_args()
    chosen = [part for part in parts.PARTS if part in (options.only or parts.USUAL)]
    return session.conduct(options, lambda runner, pool: check(runner, pool, chosen, options.arch))


if __name__ == "__main__":
    sys.exit(main())
