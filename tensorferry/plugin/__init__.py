"""The report in Airflow: a task keeps it, the UI links to it, and the API server shows it. See docs/report.md."""

URL_PREFIX = "/tensorferry"


def state_key(try_number: int, piece: int) -> str:
    """Where a report is in its task's state store. Piece 0 is the number of pieces that follow."""
    return f"tensorferry_report.{try_number}.{piece}"
