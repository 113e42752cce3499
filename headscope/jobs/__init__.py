"""What only long runs need: the resume folder, Ray and forecasts."""
