// One shape for the tokens of completions and of chat: {spelling, bytes, logprob, alternatives}.

const ESCAPED = /^bytes:((?:\\x[0-9a-f]{2})+)$/;

export function textOf(choice) {
  return choice.text ?? (choice.delta ?? choice.message).content ?? "";
}

export function tokensOf({ logprobs }) {
  if (logprobs.content) {
    return logprobs.content.map((entry) =>
      token(
        entry.token,
        entry.logprob,
        entry.top_logprobs.map((other) => [other.token, other.logprob]),
      ),
    );
  }
  return logprobs.tokens.map((spelling, index) =>
    token(spelling, logprobs.token_logprobs[index], Object.entries(logprobs.top_logprobs[index] ?? {})),
  );
}

/** The alternatives hold the token itself, marked as `chosen`, and the likeliest comes first. */
function token(spelling, logprob, pairs) {
  const alternatives = pairs.map(([text, value]) => ({ spelling: text, logprob: value }));
  const level = alternatives.filter((other) => other.logprob === logprob);
  // In the text a special token is empty and a stop is cut off, but among the alternatives both are spelled out.
  const own = level.find((other) => other.spelling === spelling) ?? level[0];
  if (own) own.chosen = true;
  else if (logprob !== null) alternatives.push({ spelling, logprob, chosen: true });
  return {
    spelling,
    bytes: bytesOf(spelling),
    logprob,
    alternatives: alternatives.sort((a, b) => b.logprob - a.logprob),
  };
}

function bytesOf(spelling) {
  const escaped = ESCAPED.exec(spelling)?.[1].split("\\x").slice(1);
  return escaped ? Uint8Array.from(escaped, (hex) => parseInt(hex, 16)) : new TextEncoder().encode(spelling);
}
