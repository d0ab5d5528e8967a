"""All that we use of the W&B client beyond its public interface. It is looked up when called.

tests/training/test_internals.py names any of it that a new client has moved.
"""


def has_key_for(host: str) -> bool:
    """`wandb.login` asks the server who we are, and says no when offline or while a run is open."""
    from wandb.sdk.lib.wbauth import authenticate_session

    found = authenticate_session(host=host, source="workbench", prompt=False, update_session=False)
    return found is not None


def is_from_dead_service(error: Exception) -> bool:
    """Whether the client's helper process has gone, for which it has no public error."""
    from wandb.sdk.mailbox.mailbox import MailboxClosedError
    from wandb.sdk.mailbox.mailbox_handle import HandleAbandonedError

    return isinstance(error, ConnectionError | MailboxClosedError | HandleAbandonedError)
