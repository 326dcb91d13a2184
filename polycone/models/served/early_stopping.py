"""Check the prefixes of a streamed answer. They have fixed sizes, so the result does not depend on timing."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from polycone.core.defaults import PREFIX_BYTES
from polycone.models.served.streaming import StreamedBody
from polycone.models.target import Reply
from polycone.models.turns import detect_tool_call


@dataclass(eq=False)
class StreamMonitor:
    """The state of one prompt's streamed request."""

    should_stop: Callable[[Reply], Awaitable[bool]] | None = None
    """None reads the answer to its end."""
    settled_reply: Reply | None = None
    """The prefix at which the latest attempt was stopped."""
    was_streamed: bool = False

    async def find_settled_prefix(self, body: StreamedBody, parse_body: Callable[[], Awaitable[Reply]]) -> bool:
        """Set `settled_reply` and return True, or return False once `body` is closed and has no such prefix.

        Args:
            body: The stream, which another task fills.
            parse_body: Returns the reply that `body` holds so far.
        """
        prefix_size = required_size = PREFIX_BYTES
        while self.should_stop:
            await body.wait_for_bytes(required_size)
            is_closed, parsed_size = body.is_closed, body.byte_count
            if parsed_size <= required_size:
                break
            reply = await parse_body()
            answer = reply.answer.encode()
            while len(answer) > prefix_size:
                prefix = replace(reply, answer=answer[:prefix_size].decode(errors="ignore"), ending="cut_off")
                is_plain = not prefix.alternative_answers and detect_tool_call(prefix, False) == prefix
                if is_plain and await self.should_stop(prefix):
                    self.settled_reply = replace(prefix, ending="settled")
                    return True
                prefix_size *= 2
            if is_closed:
                break
            required_size = parsed_size + prefix_size - len(answer)
        return False
