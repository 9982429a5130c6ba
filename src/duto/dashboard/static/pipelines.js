// Telling apart the pipelines that share a broker.

/** Each pipeline's name, with the names of its filters. */
export const byPipeline = ({ status, fleet }) =>
  Map.groupBy(Object.keys(status.filters), (name) => fleet.filters[name]?.pipeline ?? "default");

/** Each pipeline's name, with its explanation. */
export const explanations = ({ explanation }) => Object.entries(explanation?.pipelines ?? {});

export const isConstraint = (overview, name) =>
  name === overview.explanation?.constraint ||
  explanations(overview).some(([, { constraint }]) => constraint === name);
