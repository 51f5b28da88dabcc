// Asks llama.cpp's library what it makes of a file.
//
//   probe tokens FILE       for each NUL-terminated text on stdin, a line with its token ids
//   probe stops FILE        the ids that end an answer
//   probe logits FILE ID... the fp32 logits at every position
#include <llama.h>

#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

namespace {

void print_tokens(const llama_vocab* vocab) {
    for (std::string text; std::getline(std::cin, text, '\0'); std::cout << "\n") {
        std::vector<llama_token> ids(3 * text.size() + 8);
        ids.resize(llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, true));
        for (const llama_token id : ids) std::cout << id << " ";
    }
}

void print_stops(const llama_vocab* vocab) {
    for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); ++id) {
        if (llama_vocab_is_eog(vocab, id)) std::cout << id << " ";
    }
}

bool write_logits(llama_model* model, int count, char** ids) {
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = count;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context* context = llama_init_from_model(model, settings);
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; ++i) {
        batch.token[i] = std::stoi(ids[i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (!context || llama_decode(context, batch) != 0) return false;
    const int size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; ++i) std::fwrite(llama_get_logits_ith(context, i), sizeof(float), size, stdout);
    return true;
}

}  // namespace

int main(int count, char** words) {
    const std::string command = words[1];
    ggml_backend_load_all();
    llama_model_params settings = llama_model_default_params();
    settings.n_gpu_layers = 0;
    settings.vocab_only = command != "logits";
    llama_model* model = llama_model_load_from_file(words[2], settings);
    if (!model) return 1;
    if (command == "logits") return !write_logits(model, count - 3, words + 3);
    (command == "tokens" ? print_tokens : print_stops)(llama_model_get_vocab(model));
}
