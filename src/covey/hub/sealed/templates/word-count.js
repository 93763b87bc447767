// The number of words in a text, and the twenty commonest.
function run(input) {
  const words = input.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  const counts = new Map();
  for (const word of words) counts.set(word, (counts.get(word) ?? 0) + 1);
  return { words: words.length, commonest: [...counts].sort((a, b) => b[1] - a[1]).slice(0, 20) };
}
