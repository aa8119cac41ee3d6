"""Airflow's own login, with rights for each DAG, which its simple manager lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagEach(SimpleAuthManager):
    """A viewer may read only the DAG that has their name."""

    def is_authorized_dag(self, *, user, details=None, **request):
        is_theirs = user.role.lower() == "admin" or (details is not None and details.id == user.username)
        return is_theirs and super().is_authorized_dag(user=user, details=details, **request)
