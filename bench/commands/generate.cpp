#include "tandem/bench/commands/generate.h"

#include <cmath>

#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/statistics.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/models/language/language_model.h"
#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {
namespace {

GenerateOptions stream_options(const GenerateCommandOptions& options, const Session& session) {
  const bool cuts_choices = options.top_k != 0 || options.top_p != 1;
  return {.max_tokens = options.tokens.value_or(GenerateOptions().max_tokens),
          .sampling = {options.temperature.value_or(cuts_choices ? 1 : 0), options.top_k,
                       options.top_p, session.execution.seed}};
}

// A prompt that is too long by itself is the stream's to refuse.
void require_room(int64_t prompt, int64_t tokens, int64_t context) {
  if (const int64_t room = context + 1 - prompt; room > 0 && tokens > room) {
    fail("the model's context length is {}, so after a prompt of {} tokens, --tokens may be {}",
         context, prompt, room);
  }
}

// The median of up to three readings, after one that traces, packs and touches fresh pages.
double time_reading(TextStream& stream, int64_t begin) {
  stream.restart(begin);
  std::vector<double> times;
  do {
    const double start = detail::steady_seconds();
    stream.restart(begin);
    times.push_back(detail::steady_seconds() - start);
  } while (times.size() < 3 && times[0] < 1);
  return summarise(times).median;
}

Json stream_text(TextStream& stream, bool prints) {
  const double prompt_s = time_reading(stream, 0);
  // This traces the step of one token, and stands in for it if no new token is ever read.
  const double last_token_s = time_reading(stream, std::ssize(stream.prompt_ids()) - 1);
  std::string text;
  std::vector<double> times;
  for (;;) {
    const double start = detail::steady_seconds();
    const std::optional<std::string> piece = stream.next();
    if (!piece) break;
    // The first comes from the prompt's own logits.
    if (stream.token_ids().size() > 1) times.push_back(detail::steady_seconds() - start);
    text += *piece;
    if (prints) print_text(*piece);
  }
  const double token_s = times.empty() ? last_token_s : summarise(times).median;
  return {{"prompt_ids", stream.prompt_ids()},
          {"token_ids", stream.token_ids()},
          {"text", text},
          {"met_end_token", stream.has_met_end_token()},
          {"prompt_s", prompt_s},
          {"token_s", token_s},
          {"median_s", token_s},
          {"samples_s", times}};
}

void note_times(const Json& row) {
  const double token_s = row["token_s"];
  note("{}, {}: a prompt of {} in {:.3g} s, then {} token(s) at {:.3g} ms each ({:.0f} a second)",
       row["mode"].get<std::string>(), row["weights_dtype"].get<std::string>(),
       row["prompt_ids"].size(), row["prompt_s"].get<double>(), row["token_ids"].size(),
       1e3 * token_s, 1 / token_s);
  if (row.contains("prompt_loss"))
    fmt::print("prompt loss {:.4f}\n", row["prompt_loss"].get<double>());
}

}  // namespace

Files files_of(const GenerateCommandOptions& options, const Session& /*session*/) {
  return {.suspects = {options.folder}};
}

void generate_command(const GenerateCommandOptions& options, const Session& session) {
  const LanguageModel model =
      load_language_model(options.folder, session.execution.weight_format());
  const std::vector<int64_t> ids = model.tokenizer.encode(options.prompt);
  require_room(std::ssize(ids), options.tokens.value_or(0), model.network.options.max_positions);
  GenerateOptions settings = stream_options(options, session);
  Json rows = Json::array();
  for (const Mode mode : session.execution.modes_or({Mode::graph})) {
    require_mode(mode);
    settings.mode = mode;
    Json row = settings_row(options.folder, mode, session);
    row.update({{"task", "generate"},
                {"temperature", settings.sampling.temperature},
                {"top_k", options.top_k},
                {"top_p", options.top_p}});
    if (options.scores) {
      const double loss = next_token_loss(model, ids, mode);
      if (!std::isfinite(loss)) fail("the prompt's loss is not finite; check the weights");
      row["prompt_loss"] = loss;
      trim_memory_cache();
    }
    TextStream stream(model, ids, settings);
    if (!session.json) print_text(options.prompt);
    row.update(stream_text(stream, !session.json));
    if (!session.json) {
      print_text("\n");
      note_times(row);
    }
    rows.push_back(std::move(row));
  }
  if (session.json) print_json(rows);
}

}  // namespace tandem::bench
