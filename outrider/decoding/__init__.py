"""From logits to tokens: the logits pipeline, draft trees and acceptance. No I/O."""
