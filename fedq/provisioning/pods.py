"""Keeping pods together as sites come and go: two pods that differ by one site would expose it."""

from collections.abc import Collection, Iterable

Pods = tuple[tuple[str, ...], ...]


def regroup(pods: Iterable[Iterable[str]], sites: Collection[str], size: int) -> Pods:
    """Every pod that still has `size` members stays. The rest team up, or join the last pod."""
    remaining = [[name for name in pod if name in sites] for pod in pods]
    kept = [pod for pod in remaining if len(pod) >= size]
    loose = sorted(set(sites).difference(*kept))
    if kept and 0 < len(loose) < size:
        loose = kept.pop() + loose
    while len(loose) >= 2 * size:
        kept.append(loose[:size])
        del loose[:size]
    return tuple(tuple(pod) for pod in (*kept, loose) if pod)
