"""Try the laws on each rebuilt fault until one catches it, and print the share that is caught."""

import argparse
from fnmatch import fnmatch

from reporting import all_reports, catches

from tensorlaws._core.law import all_laws


def first_catch(report, likely, only_likely):
    """Every law is tried on cpu and on sim. The order only saves time."""

    def rank(law):
        return next((i for i, glob in enumerate(likely) if fnmatch(law.id, glob)), len(likely))

    for lane in dict.fromkeys([report.lane, "cpu", "sim"]):
        for law in sorted(all_laws().values(), key=rank):
            if only_likely and (rank(law) == len(likely) or lane != report.lane):
                continue
            if law.applies(report.faulty, lane) and (found := catches(report, law.id, lane)):
                return found[0]
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the faults to try (default: all)")
    parser.add_argument("--law", action="append", default=[], help="try only these globs")
    args = parser.parse_args()
    reports = {report.faulty.name: report for report in all_reports()}
    if unknown := [name for name in args.names if name not in reports]:
        parser.error(f"no fault is named {unknown[0]}")
    names, caught = args.names or list(reports), 0
    for name in names:
        pinned = reports[name].caught[:1] if reports[name].caught else ()
        found = first_catch(reports[name], args.law or pinned, only_likely=bool(args.law))
        caught += found is not None
        words = (
            f"{found.law}[{found.op}]@{found.device}\n    {found.message}" if found else "MISSED"
        )
        print(f"{name}: {words}", flush=True)
    print(f"{caught} of {len(names)} caught")


if __name__ == "__main__":
    main()
