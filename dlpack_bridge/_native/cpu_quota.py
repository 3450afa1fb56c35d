"""How much CPU time a container gives this process, by Linux's control groups."""


def quota_in_cpus(root: str = "") -> int:
    """The tightest quota of its group and those above, rounded up. 0 if there is none."""
    quotas = []
    for line in _read(f"{root}/proc/self/cgroup").split("\n"):
        match line.split(":", 2):
            case [_, "", group]:
                mount, files = "", ["cpu.max"]
            case [_, controllers, group] if "cpu" in controllers.split(","):
                mount, files = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            case _:
                continue
        # A container may see only the lower part of the tree, so some of these folders are missing.
        names = group.rstrip("/").split("/")
        for depth in range(1, len(names) + 1):
            folder = f"{root}/sys/fs/cgroup{mount}{'/'.join(names[:depth])}"
            match " ".join(_read(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdecimal():
                    quotas.append(-(-int(quota) // int(period)))
    return min(quotas, default=0)


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
