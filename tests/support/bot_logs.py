"""Logs as a server writes them: each request has its conversation's history."""

from data_fixtures import assistant, user

SYSTEM = {"role": "system", "content": "Help."}


def call(messages, answer, finish="stop"):
    message = answer if isinstance(answer, dict) else assistant(answer)
    response = {"choices": [{"message": message, "finish_reason": finish}]}
    return {"request": {"model": "m", "messages": messages}, "response": response}


def conversation(name, turns, opening=(SYSTEM,), sent=lambda messages: messages, said=assistant):
    """`sent` is what the client makes of the history, and `said` what the server logs of an answer."""
    history, rows = list(opening), []
    for turn in range(turns):
        history.append(user(f"q-{name}-{turn}?"))
        rows.append(call(sent(list(history)), said(text := f"a-{name}-{turn}.")))
        history.append(assistant(text))
    return rows
