"""Finds the steps and slow drifts in a history."""

from longwatch.results.detect.changes import (
    BLIND_CHANGE,
    MIN_CHANGE,
    POINTS_FOR_BAND,
    POINTS_FOR_NOISE,
    SUSPECT_SIGMAS,
    Change,
    History,
    Level,
    analyse_history,
    detect_changes,
)

__all__ = [
    "BLIND_CHANGE",
    "MIN_CHANGE",
    "POINTS_FOR_BAND",
    "POINTS_FOR_NOISE",
    "SUSPECT_SIGMAS",
    "Change",
    "History",
    "Level",
    "analyse_history",
    "detect_changes",
]
