import pytest

from support.coding_agents.model import LAST_WORDS
from support.coding_agents.session import AGENTS, CONTEXT_ERROR, EDITED, run_session

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.mark.parametrize("kills_engine", [False, True], ids=["unbroken", "engine killed"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_an_agent_edits_a_file_on_a_chat_only_pool(agent, kills_engine):
    session = await run_session(agent, kills_engine)

    assert (session["file"], session["said"]) == (EDITED, LAST_WORDS), session
    happened = {event for event in session["events"] if isinstance(event, str)}
    assert happened == {"subagent", "compacted"} | ({"killed"} if kills_engine else set())
    assert all(CONTEXT_ERROR in error for error in session["errors"]), session["errors"]
    assert session["runs"] == 2, "the subagent is a run of its own"
